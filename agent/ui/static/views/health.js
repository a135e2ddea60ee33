import { card, empty, facts, h, table } from "../dom.js";
import { count, ranges, span } from "../format.js";

export const title = "Probes";
export const outsideTheStore = true;

export function draw({ agent, trouble, dropped }) {
  const loss = (d) => [d.table, count(d.count), span(d.first, d.last), ranges(d.ranks), d.message];
  return [
    agent ? [about(agent), probes(agent.ranks), ranks(agent)] : absent(trouble),
    dropped.length > 0 &&
      card(
        "Dropped records",
        table(["Table", "#Records", "Steps", "Ranks", "Last message"], dropped.map(loss)),
      ),
  ];
}

function absent(trouble) {
  const advice =
    "A probe's health comes from the running agent, and none on this machine writes to this store.";
  return empty("No agent is running", trouble ?? advice, "debug-agent start --config probes.toml");
}

function about(agent) {
  const known = facts({
    Config: h("code", agent.config_path),
    Hash: h("code", agent.config_hash),
    Store: h("code", agent.store),
  });
  return card(
    "Agent",
    known,
    agent.config_error && h("p.problem", `The last edit was refused: ${agent.config_error}`),
    agent.store_error && h("p.problem", agent.store_error),
  );
}

/** Ranks on which a probe has the same condition share a row. */
function probes(all) {
  if (!all.length)
    return empty(
      "No rank of this run is known to the agent",
      "The run ended before this agent started, or it is on other machines.",
    );
  const groups = new Map();
  for (const { rank, probes, attempt } of all) {
    if (all.some((other) => other.rank === rank && other.attempt > attempt)) continue;
    for (const probe of probes) {
      const key = JSON.stringify([
        probe.name,
        probe.matched,
        probe.note,
        !probe.fired,
        !probe.dropped,
      ]);
      const group = groups.get(key) ?? { ...probe, fired: 0, dropped: 0, ranks: [] };
      groups.set(key, {
        ...group,
        fired: group.fired + probe.fired,
        dropped: group.dropped + probe.dropped,
        ranks: [...group.ranks, rank],
      });
    }
  }
  if (!groups.size)
    return empty(
      "No probes",
      "Add one to the config file. It applies from the next step.",
      '[probe.everything]\nmatch = "**"',
    );
  const row = (p) => [
    h("strong", p.name),
    condition(p),
    ranges(p.ranks.sort((a, b) => a - b)),
    count(p.matched),
    count(p.fired),
    count(p.dropped),
    p.note,
  ];
  const sorted = [...groups.values()].sort((a, b) => a.name.localeCompare(b.name));
  return card(
    "Probes",
    table(["Probe", "Condition", "Ranks", "#Sites", "#Fired", "#Dropped", "Note"], sorted.map(row)),
  );
}

function condition({ fired, dropped }) {
  if (dropped) return h("span.badge.bad", "dropping");
  return fired ? h("span.badge.good", "working") : h("span.badge.warn", "silent");
}

function ranks({ ranks: all, config_hash: latest }) {
  const row = (rank) => {
    const behind = rank.connected && ![rank.plan, rank.rejected_plan].includes(latest);
    const problems = [
      behind && "The latest config follows at its next step.",
      rank.rejected_plan && `It rejected config ${rank.rejected_plan}: ${rank.rejected_because}`,
      ...rank.problems,
    ];
    const state = h(
      rank.connected ? "span.badge.good" : "span.badge",
      rank.connected ? "attached" : "gone",
    );
    const name = `${rank.rank}${rank.attempt ? `, attempt ${rank.attempt}` : ""}`;
    return [
      name,
      state,
      rank.host,
      rank.step,
      rank.step_source,
      count(rank.records),
      count(rank.dropped),
      problems.map((text) => text && h("div", text)),
    ];
  };
  const columns = ["Rank", "State", "Host", "#Step", "Counted by", "#Records", "#Dropped", "Note"];
  return all.length > 0 && card("Ranks", table(columns, all.map(row)));
}

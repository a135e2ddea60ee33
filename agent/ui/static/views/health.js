import { card, empty, facts, h, table } from "../dom.js";
import { count, ranges, span } from "../format.js";

export const title = "Probes";
export const outsideTheStore = true;

export function draw({ agent, trouble, dropped }) {
  const loss = (d) => [d.table, count(d.count), span(d.first, d.last), ranges(d.ranks), d.message];
  return [
    agent ? [about(agent), watchers(agent.ranks), ranks(agent)] : absent(trouble),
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

function watchers(all) {
  if (!all.length) {
    const advice = "The run ended before this agent started, or it is on other machines.";
    return empty("No rank of this run is known to the agent", advice);
  }
  const latest = all.filter(
    (r) => !all.some((other) => other.rank === r.rank && other.attempt > r.attempt),
  );
  const [probes, rules] = ["probes", "rules"].map((kind) => grouped(latest, kind));
  if (!probes.length && !rules.length) {
    const advice = "Add one to the config file. It applies from the next step.";
    return empty("No probes", advice, '[probe.everything]\nmatch = "**"');
  }
  const section = (noun, groups, condition) => {
    const row = (g) => [
      h("strong", g.name),
      h(...condition(g)),
      ranges(g.ranks),
      count(g.matched),
      count(g.fired),
      count(g.dropped),
      g.note,
    ];
    const columns = [noun, "Condition", "Ranks", "#Sites", "#Fired", "#Dropped", "Note"];
    return groups.length > 0 && card(`${noun}s`, table(columns, groups.map(row)));
  };
  return [section("Probe", probes, probeCondition), section("Rule", rules, ruleCondition)];
}

/** Ranks on which a probe or a rule is in the same condition share a row. */
function grouped(all, kind) {
  const groups = new Map();
  for (const rank of all.toSorted((a, b) => a.rank - b.rank)) {
    for (const { name, matched, note, fired, dropped } of rank[kind]) {
      const key = JSON.stringify([name, matched, note, !fired, !dropped]);
      if (!groups.has(key))
        groups.set(key, { name, matched, note, fired: 0, dropped: 0, ranks: [] });
      const group = groups.get(key);
      group.fired += fired;
      group.dropped += dropped;
      group.ranks.push(rank.rank);
    }
  }
  return [...groups.values()].sort((a, b) => a.name.localeCompare(b.name));
}

function probeCondition({ fired, dropped }) {
  if (dropped) return ["span.badge.bad", "dropping"];
  return fired ? ["span.badge.good", "working"] : ["span.badge.warn", "silent"];
}

function ruleCondition({ fired, note }) {
  if (fired) return ["span.badge.bad", "fired"];
  return note ? ["span.badge.warn", "see note"] : ["span.badge.good", "watching"];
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

import { card, empty, facts, h, hint, table } from "../dom.js";
import { count, ranges, span } from "../format.js";

export const title = "Probes";
export const outsideTheStore = true;

export function draw({ agent, trouble, dropped, stored }, page) {
  const loss = (d) => [d.table, count(d.count), span(d.first, d.last), ranges(d.ranks), d.message];
  return [
    agent
      ? [about(agent), watchers(agent.ranks, page), ranks(agent)]
      : page.view && absent(trouble),
    stored && fromTheStore(stored, page),
    dropped.length > 0 &&
      card(
        "Dropped records",
        table(["Table", "#Records", "Steps", "Ranks", "Last message"], dropped.map(loss)),
      ),
  ];
}

function absent(trouble) {
  const advice =
    "No agent on this machine writes to this store. Below is what the store knows.";
  return empty("No agent is running", trouble ?? advice);
}

function fromTheStore({ config, probes, rules, counts, tables }, page) {
  const probe = (p) => [h("strong", p.name), h("code", p.settings)];
  const rule = (r) => [
    h("strong", r.name),
    count(r.fired),
    r.settings ? h("code", r.settings) : "not in the last config",
  ];
  const records = (t) => [
    t.table,
    t.attempt,
    count(t.count),
    span(t.first, t.last),
    ranges(t.ranks),
  ];
  return [
    countCards(counts.probes, counts.rules, page),
    probes.length + rules.length > 0 &&
      card(
        ["Probes and rules of the last config, ", h("code", config), page.scope()],
        probes.length > 0 && table(["Probe", "Settings"], probes.map(probe)),
        rules.length > 0 && table(["Rule", "#Firings", "Settings"], rules.map(rule)),
      ),
    card(
      ["Stored records", page.scope()],
      tables.length
        ? table(["Table", "#Attempt", "#Records", "Steps", "Ranks"], tables.map(records))
        : hint("The run has no statistics, dumps, spans or notes."),
    ),
  ];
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
    [agent.store_error, ...agent.problems].map((text) => text && h("p.problem", text)),
  );
}

function watchers(all, page) {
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
  return countCards(probes, rules, page);
}

function countCards(probes, rules, page) {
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
    return groups.length > 0 && card([`${noun}s`, page.scope()], table(columns, groups.map(row)));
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
      rank.missed_step !== null &&
        `It missed step ${rank.missed_step}, which config ${rank.plan} was meant for.`,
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

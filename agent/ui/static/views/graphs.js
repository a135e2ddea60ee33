import { extents, nothingMatches } from "../controls.js";
import { card, empty, h, hint, table } from "../dom.js";
import { count, duration, plural, ranges, span } from "../format.js";
import { EXTENTS } from "../page.js";

export const title = "Graphs";
export const filters = () => EXTENTS;

const KINDS = { compilation: "compilation", execution: "execution", graph_break: "graph break" };

export function controls(data, page) {
  return extents(page);
}

export function draw({ groups, any_stored }, page) {
  if (!groups.length && any_stored) return nothingMatches(page);
  if (!groups.length) {
    const advice =
      "To learn why each graph is compiled or run, and from which line, add this to the config file:";
    return empty(
      "No executions or compilations",
      advice,
      "[explain]\nexecutions = true\ncompilations = true",
    );
  }
  return Object.entries(KINDS).map(([kind, noun]) => {
    const own = groups.filter((group) => group.kind === kind);
    if (!own.length) return null;
    const columns = ["Cause and line", "#Count", "", "#Time", "#Graphs", "Steps", "Ranks"];
    const more =
      own[0].groups > own.length &&
      hint(`The ${own.length} most frequent of ${count(own[0].groups)} groups.`);
    return card(
      [plural(own[0].total, noun), page.scope()],
      table(
        columns,
        own.map((group) => row(group, own[0].count, page)),
      ),
      more,
      own.some((group) => group.repeats) &&
        hint("Repeats are stored as one count every few seconds, so their steps are approximate."),
    );
  });
}

function withinPackage(line) {
  return line.replace(/^.*\/(site|dist)-packages\//, "");
}

function row(group, most, page) {
  const key = JSON.stringify([group.kind, group.cause, group.line, group.user_line]);
  const ontoggle = (event) => (page.memory[key] = event.target.open);
  const line = group.user_line ?? group.line;
  const inside = line !== group.line && h("span.hint", ` inside ${withinPackage(group.line)}`);
  const cause = h(
    "details",
    { open: page.memory[key] ?? !page.view, ontoggle },
    h("summary", h("strong", group.cause), " ", h("code", line), inside),
    h("p.message", group.message),
    group.messages > 1 && hint(`The last of ${count(group.messages)} different messages.`),
    group.frames && h("pre", group.frames),
  );
  const bar = h("div.bar", h("div", { style: { width: `${(100 * group.count) / most}%` } }));
  const { first, last } = group;
  const steps = group.repeats && last > first ? `${first} to about ${last}` : span(first, last);
  return [
    cause,
    count(group.count),
    bar,
    duration(group.duration_ns),
    group.graphs || "–",
    steps,
    ranges(group.ranks),
  ];
}

import { extents } from "../controls.js";
import { card, empty, h, hint, table } from "../dom.js";
import { count, duration, plural, ranges, span } from "../format.js";

export const title = "Graphs";

const KINDS = { compilation: "compilation", execution: "execution", graph_break: "graph break" };

export function controls(data, page) {
  return extents(page);
}

export function draw({ groups }, page) {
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
      plural(own[0].total, noun),
      table(
        columns,
        own.map((group) => row(group, own[0].count, page)),
      ),
      more,
    );
  });
}

function row(group, most, page) {
  const key = JSON.stringify([group.kind, group.cause, group.line]);
  const ontoggle = (event) => (page.memory[key] = event.target.open);
  const cause = h(
    "details",
    { open: page.memory[key] ?? !page.view, ontoggle },
    h("summary", h("strong", group.cause), " ", h("code", group.line)),
    h("p.message", group.message),
    group.frames && h("pre", group.frames),
  );
  const bar = h("div.bar", h("div", { style: { width: `${(100 * group.count) / most}%` } }));
  const steps = span(group.first, group.last);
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

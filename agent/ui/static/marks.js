// Config edits and rule firings: a sign on the step axis, and a row in a table.
import { card, h, hint, table } from "./dom.js";
import { count, ranges } from "./format.js";
import { EXTENTS } from "./page.js";

export const MARKS = {
  config: { sign: "◆", name: "config edit", color: "edit" },
  rule: { sign: "▼", name: "rule firing", color: "nan" },
};

/** One sign for marks of one kind that fall on the same place. */
export function pin(marks) {
  const { sign, name } = MARKS[marks[0].kind];
  const describe = (mark) =>
    [`step ${mark.step}, ${name} on rank ${ranges(mark.ranks)}: ${mark.message}`]
      .concat(mark.changes ?? [])
      .join("\n  ");
  return h(`span.pin.${marks[0].kind}`, { title: marks.map(describe).join("\n") }, sign);
}

/** The `pins` of a grid whose columns start at `steps`. */
export function pinsOver(marks, steps, bucket) {
  const column = (mark) => steps.findIndex((step) => step + bucket > mark.step);
  const together = Map.groupBy(marks, (mark) => `${mark.kind} ${column(mark)}`);
  const pins = [...together.values()].map((own) => ({ column: column(own[0]), node: pin(own) }));
  return pins.filter(({ column }) => column >= 0);
}

export function markTable(marks, page) {
  if (!marks.length) return null;
  const row = (mark) => [
    h("span.whole", pin([mark]), " ", MARKS[mark.kind].name),
    when(mark),
    ranges(mark.ranks),
    h("span.message", mark.message),
  ];
  const { total } = marks[0];
  const more = page.view ? " Narrow the steps or ranks to see the others." : "";
  return card(
    ["Edits and firings", page.scope(EXTENTS)],
    table(["Event", "#Step", "Ranks", "Message"], marks.map(row)),
    total > marks.length && hint(`${marks.length} of ${count(total)}.${more}`),
    marks.filter((mark) => mark.kind === "config").map(edit),
  );
}

function when({ step, attempt }) {
  return `${step}${attempt ? `, attempt ${attempt}` : ""}`;
}

function edit(mark) {
  const heading = h("h3", `What the edit at step ${when(mark)} changed`);
  if (mark.changes?.length) return [heading, h("pre", mark.changes.join("\n"))];
  const nothing = mark.changes ? "Only comments or layout." : "The store lacks one of the configs.";
  return [heading, hint(nothing)];
}

// Config edits and rule firings: a sign on the step axis, and a row in a table.
import { card, h, table } from "./dom.js";
import { ranges } from "./format.js";

export const MARKS = {
  config: { sign: "◆", name: "config edit", color: "edit" },
  rule: { sign: "▼", name: "rule firing", color: "nan" },
};

export function pin(mark) {
  const { sign, name } = MARKS[mark.kind];
  return h(`span.pin.${mark.kind}`, { title: `step ${mark.step}, ${name}: ${mark.message}` }, sign);
}

export function markTable(marks) {
  const row = (mark) => [
    h("span.whole", pin(mark), " ", MARKS[mark.kind].name),
    mark.step,
    ranges(mark.ranks),
    h("span.message", mark.message),
  ];
  const columns = ["Event", "#Step", "Ranks", "Message"];
  return marks.length > 0 && card("Edits and firings", table(columns, marks.map(row)));
}

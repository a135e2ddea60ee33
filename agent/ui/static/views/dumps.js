import { histogram } from "../charts.js";
import { scale } from "../colors.js";
import { extents, input, pattern, select } from "../controls.js";
import { card, empty, facts, h, hint, table } from "../dom.js";
import { count, number, tensor } from "../format.js";
import { grid } from "../grid.js";

export const title = "Dumps";

export function controls(data, page) {
  if (!data.dump) return [pattern(page), extents(page)];
  return (
    data.slice?.index && [
      input(page, "Slice", "index", data.slice.index, 22),
      select(page, "Colours", "scale", ["linear", ["log", "logarithmic"]]),
    ]
  );
}

export function draw(data, page) {
  if (data.dump) return [about(data, page), data.slice && plane(data, page)];
  if (!data.total) {
    const snippet = '[rule.blowup]\nwhen = "nonfinite"\nmatch = "**"\nthen = ["dump"]';
    return empty(
      "No dumps",
      'Tensors are stored by a probe with the action "dump", or by a rule:',
      snippet,
    );
  }
  const more = data.total > data.dumps.length;
  const note =
    more &&
    hint(`${data.dumps.length} of ${count(data.total)}: those that rules took, then the latest.`);
  return card("Dumps", dumpTable(data.dumps, page), note);
}

export function dumpTable(dumps, page) {
  const row = (dump) => [
    page.link("dumps", { id: dump.id }, h("code", dump.site)),
    tensor(dump),
    dump.step,
    dump.rank,
    h("code", shape(dump)),
    dump.rule ? `rule ${dump.rule}` : "probe",
  ];
  return table(["Site", "Tensor", "#Step", "#Rank", "Type", "Taken by"], dumps.map(row));
}

function shape(dump) {
  return `${dump.dtype}[${dump.shape.join(", ")}]`;
}

function about({ dump, summary, note }, page) {
  const alarming = (amount) => (amount ? h("strong.bad", count(amount)) : "0");
  const known = facts({
    Step: dump.step,
    Rank: dump.rank,
    Type: h("code", shape(dump)),
    NaN: alarming(summary.nan),
    Inf: alarming(summary.inf),
    Zeros: count(summary.zeros),
    Min: number(summary.min),
    Max: number(summary.max),
    "First non-finite":
      summary.first_nonfinite && h("code", `[${summary.first_nonfinite.join(", ")}]`),
  });
  const charts = [
    summary.histogram && histogram(page, "Finite values", summary.histogram),
    summary.magnitudes &&
      histogram(page, "Their magnitudes, in powers of two", summary.magnitudes, (n) => `2^${n}`),
  ];
  return card(
    ["Dump of ", h("code", dump.site), ` ${tensor(dump)}`],
    known,
    note && hint(note),
    dump.dtype.startsWith("complex") && hint("Complex numbers are shown by their magnitude."),
    summary.histogram ? h("div.charts", charts) : hint("It has no finite value."),
    hint("In Python: ", h("code", `open_store(url).load(${JSON.stringify(dump.id)})`)),
  );
}

function plane({ slice }, page) {
  const { rows, columns, block, fixed } = slice;
  const rowHeight = Math.max(4, Math.min(22, Math.floor(420 / rows.length)));
  const flat = fixed.filter((n) => n === null).length < 2;
  const at = (axis, index) => {
    const start = [rows, columns][axis][index];
    return `${start}${block[axis] > 1 ? "…" : ""}`;
  };
  const index = (...free) => fixed.map((n) => n ?? (flat ? free.pop() : free.shift())).join(", ");
  const figure = grid(page, {
    name: "Slice",
    values: slice.values,
    flags: slice.flags,
    scale: scale(page.params.scale ?? "linear", slice.values),
    columns,
    rowHeight,
    rowLabel: (row) =>
      !flat && row % Math.ceil(16 / rowHeight) === 0 && h("span.index", String(rows[row])),
    place: (row, column) => `[${index(at(0, row), at(1, column))}]`,
  });
  const pooled = block[0] * block[1] > 1;
  const note = `A cell is the extreme of ${block.join(" × ")} values.${page.view ? " Narrow the slice to see each." : ""}`;
  return card(["Slice ", h("code", `[${slice.index}]`)], figure, pooled && hint(note));
}

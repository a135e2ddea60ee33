import { histogram } from "../charts.js";
import { scale } from "../colors.js";
import { extents, input, nothingMatches, pattern, select } from "../controls.js";
import { card, empty, facts, h, hint, table } from "../dom.js";
import { count, plural, tensor } from "../format.js";
import { grid } from "../grid.js";
import { CARRIED_FILTERS } from "../page.js";

export const title = "Dumps";
export const filters = ({ id }) => (id ? ["index"] : ["site", ...CARRIED_FILTERS]);

/** How far a slice around one element reaches, in rows and in columns. */
const REACH = [8, 16];

export function controls(data, page) {
  if (!data.dump) return [pattern(page, data), extents(page)];
  return (
    data.slice?.index && [
      input(page, "Slice", "index", data.slice.index, 22),
      select(page, "Colours", "scale", ["linear", ["log", "logarithmic"]]),
    ]
  );
}

export function draw(data, page) {
  if (data.dump) return [about(data, page), data.slice && plane(data, page)];
  if (!data.total && data.any_stored) return nothingMatches(page, data);
  if (!data.total) {
    const snippet = '[rule.blowup]\nwhen = "nonfinite"\nmatch = "**"\nthen = ["dump"]';
    return empty(
      "No dumps",
      'Tensors are stored by a probe with the action "dump", or by a rule:',
      snippet,
    );
  }
  const notes = [
    data.total > data.dumps.length && `${data.dumps.length} of ${count(data.total)}. `,
    "Those with a NaN or inf come first, then those that rules took, then the latest. ",
    data.unchecked > 0 &&
      `Of those left out, ${count(data.unchecked)} have no statistics, and were not checked for NaN or inf. `,
    data.drawn === 0 && "This report leaves out their values.",
    data.drawn > 0 && `This report draws the first ${data.drawn}; debug-agent ui shows the rest.`,
  ];
  const heading = page.view ? ["Dumps", page.scope()] : `The fault's ${plural(data.total, "dump")}`;
  return card(heading, dumpTable(data.dumps, page), hint(notes));
}

function alarming(amount) {
  if (amount === null) return h("span.hint", { title: "Open it to count them." }, "not counted");
  return amount ? h("strong.bad", count(amount)) : "0";
}

export function dumpTable(dumps, page) {
  const row = (dump) => [
    page.link("dumps", { id: dump.id }, h("code", dump.site)),
    tensor(dump),
    step(dump),
    dump.rank,
    alarming(dump.nan),
    alarming(dump.inf),
    h("code", shape(dump)),
    dump.rule ? `rule ${dump.rule}` : "probe",
  ];
  const columns = ["Site", "Tensor", "#Step", "#Rank", "#NaN", "#Inf", "Type", "Taken by"];
  return table(columns, dumps.map(row));
}

function step(dump) {
  return `${dump.step}${dump.attempt ? `, attempt ${dump.attempt}` : ""}`;
}

/** A slice that is small enough to show each value near the element at `place`. */
function around(place) {
  const part = (n, axis) => {
    const reach = REACH.at(axis - place.length);
    return reach ? `${Math.max(0, n - reach)}:${n + reach + 1}` : n;
  };
  return place.map(part).join(", ");
}

function shape(dump) {
  return `${dump.dtype}[${dump.shape.join(", ")}]`;
}

function about({ dump, summary, note }, page) {
  const first = summary.first_nonfinite;
  const known = facts({
    Step: step(dump),
    Rank: dump.rank,
    Type: h("code", shape(dump)),
    NaN: alarming(summary.nan),
    Inf: alarming(summary.inf - summary.negative_inf),
    "-Inf": alarming(summary.negative_inf),
    Zeros: count(summary.zeros),
    Min: summary.exact?.[0],
    Max: summary.exact?.[1],
    "First non-finite":
      first && page.variant({ index: around(first) }, h("code", `[${first.join(", ")}]`)),
  });
  const charts = [
    summary.histogram && histogram(page, "Finite values", summary.histogram),
    summary.magnitudes &&
      histogram(page, "Their magnitudes, in powers of two", summary.magnitudes, (n) => `2^${n}`),
  ];
  return card(
    ["Dump of ", h("code", dump.site), ` ${tensor(dump)}`, page.scope([])],
    known,
    note && hint(note),
    dump.dtype.startsWith("complex") && hint("Complex numbers are shown by their magnitude."),
    summary.histogram ? h("div.charts", charts) : hint("It has no finite value."),
    hint("In Python: ", h("code", `open_store(url).load(${JSON.stringify(dump.id)})`)),
  );
}

function plane({ slice, bad_index }, page) {
  const { rows, columns, block, fixed, strides, stops } = slice;
  const pooled = block[0] * block[1] > 1;
  const rowHeight = Math.max(4, Math.min(22, Math.floor(420 / rows.length)));
  const flat = fixed.filter((n) => n === null).length < 2;
  const at = (axis, index, keepAxis = false) => {
    const starts = [rows, columns][axis];
    if (block[axis] === 1 && !keepAxis) return starts[index];
    const stop = starts[index + 1] ?? stops[axis];
    return `${starts[index]}:${stop < 0 ? "" : stop}${strides[axis] === 1 ? "" : `:${strides[axis]}`}`;
  };
  const index = (...free) => fixed.map((n) => n ?? (flat ? free.pop() : free.shift())).join(", ");
  const figure = grid(page, {
    name: "Slice",
    values: slice.values,
    flags: slice.flags,
    scale: scale(page.params.scale ?? "linear", slice.values),
    texts: slice.texts,
    rows,
    columns,
    rowHeight,
    rowLabel: (row) =>
      !flat && row % Math.ceil(16 / rowHeight) === 0 && h("span.index", String(rows[row])),
    place: (row, column) => `[${index(at(0, row), at(1, column))}]`,
    open: pooled && ((r, c) => page.change({ index: index(at(0, r, true), at(1, c, true)) })),
  });
  const note = `A cell is the extreme of ${block.join(" × ")} values.${page.view ? " Click one, or narrow the slice, to see each." : ""}`;
  const mistake =
    bad_index && h("p.problem", { role: "alert" }, `${bad_index}. The default slice is shown.`);
  return card(["Slice ", h("code", `[${slice.index}]`)], mistake, figure, pooled && hint(note));
}

// The part of the Site view that shows a tensor's histograms over time.
import { scale } from "../colors.js";
import { card, h, hint, table } from "../dom.js";
import { count, number, span } from "../format.js";
import { grid } from "../grid.js";
import { pinsOver } from "../marks.js";

export function histogramCard({ histograms, tensor, marks, restarted }, page) {
  const { paths, total, bucket } = histograms;
  if (!paths.length) {
    const advice = 'For histograms over time, probe this tensor with actions = ["histogram"].';
    return page.view && hint(advice);
  }
  const pool = [bucket > 1 && `${count(bucket)} steps`, restarted && "attempts"].filter(Boolean);
  const picture = ({ path, dtype, labels, steps, shares, casts, last }) => {
    const name = `${tensor}${path && `[${path}]`}, ${dtype}`;
    const end = (column) => steps[column] + bucket - 1;
    const map = grid(page, {
      name: `Histograms of ${name}`,
      values: shares,
      flags: shares.map((row) => row.map(() => 0)),
      scale: scale(casts.length ? "log" : "linear", shares),
      rows: labels,
      columns: steps,
      axis: "step",
      pins: pinsOver(marks, steps, bucket),
      rowHeight: 13,
      rowLabel: (row) => h("span.index.whole", labels[row]),
      texts: shares.map((row) => row.map((share) => percent(share ?? 0))),
      place: (row, column) => `${labels[row]}, step ${span(steps[column], end(column))}`,
      zoom: (first, last) => page.change({ steps: `${steps[first]}-${end(last)}` }),
    });
    return [h("h3", name), map, casts.length > 0 && castTable(casts, last)];
  };
  return card(
    ["Histograms over time", page.scope()],
    paths.map(picture),
    hint(
      "A cell is its row's share of the finite values, over ",
      `${[...pool, "all calls"].join(", ")} and all ranks shown, with shards merged.`,
      total > paths.length && ` ${paths.length} of ${count(total)} paths; choose one under Path.`,
      paths.some(({ casts }) => casts.length) &&
        " A cast's losses are shares of the nonzero values, in the worst call and rank; a range means that its limit falls inside a bin.",
    ),
  );
}

function percent(share) {
  return `${number(100 * share, 3)}%`;
}

function castTable(casts, step) {
  const range = (ends) => [...new Set(ends.map(percent))].join(" to ");
  const row = (cast) => [cast.format, ...[cast.underflow, cast.overflow, cast.scaled].map(range)];
  const columns = [`Cast at step ${step}`, "#Underflow", "#Overflow", "#Underflow if scaled"];
  return table(columns, casts.map(row));
}

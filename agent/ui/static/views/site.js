import { curves, lineLegend } from "../charts.js";
import { extents, select } from "../controls.js";
import { card, empty, facts, h, hint } from "../dom.js";
import { NONFINITE, STATISTICS, capital, count } from "../format.js";
import { markTable } from "../marks.js";
import { dumpTable } from "./dumps.js";
import { noStatistics } from "./heatmap.js";

export const title = "Site";

export function controls(data, page) {
  if (data.site === null) return null;
  const paths = data.paths.filter(Boolean);
  return [
    select(page, "Site", "site", data.sites, data.site),
    select(page, "Tensor", "tensor", data.tensors, data.tensor),
    data.paths.length > 1 && select(page, "Path", "path", [["", "all"], ...paths]),
    data.sharded && select(page, "Shards", "shards", ["merged", ["apart", "by rank"]]),
    select(page, "Axis", "scale", [["auto", "automatic"], "linear", ["log", "logarithmic"]]),
    extents(
      page,
      data.lines.some((line) => line.attempt),
    ),
  ];
}

export function draw(data, page) {
  if (data.site === null) return noStatistics();
  if (!data.lines.length)
    return empty(data.site, "No statistics for these steps and ranks. Widen or clear them above.");
  const lines = data.lines.map((line) => ({ ...line, label: lineLabel(line, data) }));
  const notes = [
    data.bucket > 1 && `A point is the extreme of ${count(data.bucket)} steps. `,
    data.total > lines.length &&
      `${lines.length} of ${count(data.total)} curves, the first to go non-finite among them. Name others under Ranks.`,
  ].filter(Boolean);
  return [
    card(
      [h("code", data.site), ` ${data.tensor}`],
      h(
        "div.between",
        facts({ Type: data.type, Source: data.source && h("code", data.source) }),
        legends(lines),
      ),
      statisticCharts(page, lines, Object.keys(STATISTICS), { ...data, scale: page.params.scale }),
      notes.length > 0 && hint(notes),
    ),
    page.view && markTable(data.marks),
    page.view && data.dumps.length > 0 && card("Dumps", dumpTable(data.dumps, page)),
  ];
}

export function lineLabel({ rank, attempt }, { merged }) {
  return `${merged ? "all shards" : `rank ${rank}`}${attempt ? `, attempt ${attempt}` : ""}`;
}

export function legends(lines) {
  const legend = lineLegend(lines);
  for (const flag of [1, 2].filter((n) => lines.some((line) => line.flags.includes(n)))) {
    legend.append(h("span", h(`span.band.flag-${flag}`), `has ${NONFINITE[flag]}`));
  }
  return legend;
}

export function statisticCharts(page, lines, stats, options) {
  const chart = (stat) => {
    const own = lines.map((line) => ({ ...line, values: line[stat] }));
    return curves(page, capital(STATISTICS[stat]), own, options);
  };
  return h("div.charts", stats.map(chart));
}

import { curves, lineLegend } from "../charts.js";
import { extents, nothingMatches, select } from "../controls.js";
import { card, facts, h, hint } from "../dom.js";
import { NONFINITE, STATISTICS, capital, count } from "../format.js";
import { markTable } from "../marks.js";
import { EXTENTS } from "../page.js";
import { dumpTable } from "./dumps.js";
import { noStatistics } from "./heatmap.js";
import { histogramCard } from "./histograms.js";

export const title = "Site";
export const filters = () => ["path", ...EXTENTS];
export const defaults = ({ site }) => ({ site });

export function controls(data, page) {
  if (data.site === null) return null;
  const paths = data.paths.filter(Boolean);
  return [
    select(page, "Site", "site", data.sites, data.site),
    select(page, "Tensor", "tensor", data.tensors, data.tensor),
    (data.paths.length > 1 || page.params.path) &&
      select(page, "Path", "path", [["", "all"], ...paths]),
    data.sharded && select(page, "Shards", "shards", ["merged", ["apart", "by rank"]]),
    select(page, "Axis", "scale", [["auto", "automatic"], "linear", ["log", "logarithmic"]]),
    extents(page, data.restarted),
  ];
}

export function draw(data, page) {
  if (data.site === null) return noStatistics();
  if (!data.lines.length) return nothingMatches(page);
  const lines = data.lines.map((line) => ({ ...line, label: lineLabel(line, data) }));
  const { tensor = data.tensor } = page.params;
  const more = page.link("dumps", { site: data.site, match: null }, "See all");
  return [
    card(
      [h("code", data.site), ` ${data.tensor}`, page.scope()],
      tensor !== data.tensor && hint(`This site has no statistics for ${tensor}.`),
      h(
        "div.between",
        facts({ Type: data.type, Source: data.source && h("code", data.source) }),
        legends(lines),
      ),
      statisticCharts(page, lines, Object.keys(STATISTICS), { ...data, scale: page.params.scale }),
      omissions(data, lines.length, page),
    ),
    histogramCard(data, page),
    page.view && markTable(data.marks, page),
    page.view &&
      data.dumps.length > 0 &&
      card(
        ["Dumps", page.scope(EXTENTS)],
        dumpTable(data.dumps, page),
        data.total_dumps > data.dumps.length &&
          hint(`${data.dumps.length} of ${count(data.total_dumps)}. `, more),
      ),
  ];
}

/** Says what a point pools, and how many of the curves are drawn. */
export function omissions({ bucket, paths, total }, drawn, page) {
  const pool = [
    bucket > 1 && `${count(bucket)} steps`,
    paths.length > 1 && !page.params.path && `${paths.length} paths`,
  ].filter(Boolean);
  const notes = [
    pool.length > 0 && `A point is the extreme of ${pool.join(" and ")}. `,
    total > drawn &&
      `${drawn} of ${count(total)} curves, the first to go non-finite among them. Name others under Ranks.`,
  ].filter(Boolean);
  return notes.length > 0 && hint(notes);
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

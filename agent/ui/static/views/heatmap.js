import { SCALES, scale } from "../colors.js";
import { extents, nothingMatches, pattern, select } from "../controls.js";
import { card, empty, h, hint } from "../dom.js";
import { STATISTICS, capital, count, span } from "../format.js";
import { grid } from "../grid.js";
import { markTable, pinsOver } from "../marks.js";
import { CARRIED_FILTERS } from "../page.js";

export const title = "Heat map";
export const filters = () => CARRIED_FILTERS;

export function controls(data, page) {
  return [
    select(page, "Statistic", "stat", Object.entries(STATISTICS), data.stat),
    select(page, "Tensor", "tensor", data.tensors, data.tensor),
    select(page, "Colours", "scale", Object.entries(SCALES)),
    pattern(page, data),
    extents(page, data.restarted),
  ];
}

export function draw(data, page) {
  return [heatmapCard(data, page), page.view && markTable(data.marks, page)];
}

export function noStatistics() {
  const snippet = '[probe.everything]\nmatch = "**"\nactions = ["stats"]';
  return empty(
    "No statistics yet",
    "Add a probe to the config file. It applies from the next step.",
    snippet,
  );
}

/** `options` may have a `run`, a `culprit` to stress, a `note`, `colors`, and `open(site)`. */
export function heatmapCard(data, page, options = {}) {
  const { sites, steps, bucket, tensor } = data;
  if (!data.tensors.length) return noStatistics();
  const heading = `${capital(STATISTICS[data.stat])} of each site's ${tensor}`;
  if (!data.tensors.includes(tensor)) {
    const has = `It has them for: ${data.tensors.join(", ")}. Choose one under Tensor.`;
    return empty(`Run ${options.run ?? page.params.run} has no statistics for ${tensor}`, has);
  }
  if (!steps.length) return nothingMatches(page, data, CARRIED_FILTERS);
  const end = (column) => steps[column] + bucket - 1;
  const figure = grid(page, {
    name: options.run ? `${options.run}: ${heading}` : heading,
    values: data.values,
    flags: data.flags,
    scale: options.colors ?? scale(page.params.scale, data.values),
    rows: sites,
    columns: steps,
    axis: "step",
    pins: pinsOver(data.marks, steps, bucket),
    rowHeight: sites.length > 40 ? 15 : 19,
    rowLabel: (row) =>
      h(
        sites[row] === options.culprit ? "span.name.culprit" : "span.name",
        { title: sites[row] },
        h("bdi", sites[row]),
      ),
    place: (row, column) => `${sites[row]}, step ${span(steps[column], end(column))}`,
    open: (row) =>
      options.open ? options.open(sites[row]) : page.go("site", { site: sites[row], tensor }),
    zoom: (first, last) => page.change({ steps: `${steps[first]}-${end(last)}` }),
  });
  const pool = [
    bucket > 1 && `${count(bucket)} steps`,
    data.several_ranks && (page.params.ranks ? "the chosen ranks" : "all ranks"),
    data.restarted && (page.params.attempts ? "the chosen attempts" : "all attempts"),
  ].filter(Boolean);
  const notes = [
    options.note && `${options.note} `,
    pool.length > 0 && `A cell is the extreme of ${pool.join(" and ")}. `,
    data.matched > sites.length && [
      `${sites.length} of ${count(data.matched)} sites: the first to go non-finite, and an even sample. `,
      page.view === "verdict"
        ? page.link("heatmap", { tensor }, "See more")
        : page.view && "Narrow them with a pattern.",
    ],
  ].filter(Boolean);
  const scope = page.scope(CARRIED_FILTERS, options.run);
  return card([heading, scope], figure, notes.length > 0 && hint(notes));
}

import { SCALES, scale } from "../colors.js";
import { extents, pattern, select } from "../controls.js";
import { card, empty, h, hint } from "../dom.js";
import { STATISTICS, capital, count, span } from "../format.js";
import { grid } from "../grid.js";
import { markTable, pin } from "../marks.js";

export const title = "Heat map";

export function controls(data, page) {
  return [
    select(page, "Statistic", "stat", Object.entries(STATISTICS), data.stat),
    select(page, "Tensor", "tensor", data.tensors, data.tensor),
    select(page, "Colours", "scale", Object.entries(SCALES)),
    pattern(page),
    extents(page, data.restarted),
  ];
}

export function draw(data, page) {
  return [heatmapCard(data, page), page.view && markTable(data.marks)];
}

export function noStatistics() {
  const snippet = '[probe.everything]\nmatch = "**"\nactions = ["stats"]';
  return empty(
    "No statistics yet",
    "Add a probe to the config file. It applies from the next step.",
    snippet,
  );
}

/** `options` may have a `heading`, a `culprit` to stress, `colors`, and `open(site)`. */
export function heatmapCard(data, page, options = {}) {
  const { sites, steps, bucket, tensor } = data;
  if (!data.tensors.length) return noStatistics();
  const heading = options.heading ?? `${capital(STATISTICS[data.stat])} of each site's ${tensor}`;
  if (!steps.length)
    return empty(
      heading,
      "No statistics for these sites, steps and ranks. Widen or clear them above.",
    );
  const end = (column) => steps[column] + bucket - 1;
  const pins = data.marks.map((mark) => ({
    column: steps.findIndex((_, c) => end(c) >= mark.step),
    node: pin(mark),
  }));
  const figure = grid(page, {
    name: heading,
    values: data.values,
    flags: data.flags,
    scale: options.colors ?? scale(page.params.scale, data.values),
    columns: steps,
    axis: "step",
    pins: pins.filter(({ column }) => column >= 0),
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
  const notes = [
    bucket > 1 && `A cell is the extreme of ${count(bucket)} steps. `,
    data.matched > sites.length && [
      `${sites.length} of ${count(data.matched)} sites: the first to go non-finite, and an even sample. `,
      page.view === "verdict"
        ? page.link("heatmap", { tensor }, "See more")
        : page.view && "Narrow them with a pattern.",
    ],
  ].filter(Boolean);
  return card(heading, figure, notes.length > 0 && hint(notes));
}

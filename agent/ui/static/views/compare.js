import { scale } from "../colors.js";
import { select } from "../controls.js";
import { card, empty, facts, h, hint } from "../dom.js";
import { STATISTICS, count, number, tensor } from "../format.js";
import * as heatmap from "./heatmap.js";
import { legends, lineLabel, statisticCharts } from "./site.js";

export const title = "Compare";

export function controls(data, page) {
  return (
    data.other && [
      select(page, "With", "other", data.others, data.other),
      heatmap.controls(data.heatmaps[0], page),
    ]
  );
}

export function draw(data, page) {
  if (!data.other) {
    const command =
      "DEBUG_AGENT_RUN=second debug-agent run --config probes.toml -- python train.py";
    return empty(
      "Only one run",
      "Record another into the same store, with the same probes:",
      command,
    );
  }
  const names = [data.run, data.other];
  const maps = aligned(data.heatmaps);
  const colors = scale(
    page.params.scale,
    maps.flatMap((map) => map.values),
  );
  const options = { colors, culprit: data.first?.site, open: (site) => page.change({ site }) };
  const heading = (map, n) => `${names[n]}: ${STATISTICS[map.stat]} of ${map.tensor}`;
  const cards = maps.map((map, n) =>
    heatmap.heatmapCard(map, page, { ...options, heading: heading(map, n) }),
  );
  return [difference(data), overlay(data, names, page), h("div.pair", cards)];
}

function difference({ first, compared, notes }) {
  const more = notes.map((note) => hint(note));
  if (!first) {
    const heading = compared
      ? `No difference in ${count(compared)} tensors`
      : "These runs cannot be compared";
    return h("section.card.verdict", h("h1", heading), more);
  }
  const known = facts({
    Rank: first.rank,
    Tensor: tensor(first),
    "Judged by": first.basis,
    "Relative error": first.rel_error != null && number(first.rel_error),
    Source: first.source && h("code", first.source),
  });
  const heading = h("h1", "First difference in ", h("code", first.site), ` at step ${first.step}`);
  return h("section.card.verdict.fault", heading, h("p.message", first.detail), known, more);
}

function overlay({ site, curves, heatmaps }, names, page) {
  const labelled = (side, n) =>
    side.lines
      .slice(0, 4)
      .map((line) => ({ ...line, label: `${names[n]}, ${lineLabel(line, side)}` }));
  const lines = curves.flatMap(labelled);
  if (!lines.length)
    return site && card(h("code", site), hint("The runs do not both have statistics for it here."));
  const stats = [...new Set([heatmaps[0].stat, "absmax", "mean", "std"])].slice(0, 3);
  const options = { bucket: curves[0].bucket, marks: heatmaps.flatMap((map) => map.marks) };
  return card(
    [h("code", site), ` ${heatmaps[0].tensor}`],
    legends(lines),
    statisticCharts(page, lines, stats, options),
  );
}

/** Gives both maps the same rows and columns, so that the eye can go straight across. */
function aligned(maps) {
  const sites = [...new Set(maps.flatMap((map) => map.sites))];
  const steps = [...new Set(maps.flatMap((map) => map.steps))].sort((a, b) => a - b);
  return maps.map((map) => {
    const columns = steps.map((step) => map.steps.indexOf(step));
    const rows = sites.map((site) => map.sites.indexOf(site));
    const spread = (cells, absent) =>
      rows.map((row) => columns.map((column) => cells[row]?.[column] ?? absent));
    const bucket = Math.max(...maps.map((each) => each.bucket));
    return {
      ...map,
      sites,
      steps,
      bucket,
      values: spread(map.values, null),
      flags: spread(map.flags, 0),
    };
  });
}

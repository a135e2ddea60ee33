import { curves } from "../charts.js";
import { card, h } from "../dom.js";
import { markTable } from "../marks.js";
import { heatmapCard } from "./heatmap.js";

export const title = "Verdict";

const FAULTS = {
  nan: "NaN",
  inf: "Infinity",
  rank_drift: "Rank drift",
  stall: "Stall",
  spike: "Spike",
  threshold: "Threshold passed",
  recompiles: "Recompiles",
};

export function draw(data, page) {
  const { fault, heatmap, notes } = data;
  const options = { marks: heatmap.marks, bucket: data.bucket };
  const charts = notes.map((note) =>
    curves(page, note.key, [{ ...note, label: note.key }], options),
  );
  return [
    fault
      ? finding(data, page)
      : h("section.card.verdict", h("h1", "No fault found"), data.lines.map(sentence)),
    heatmapCard(heatmap, page, { culprit: fault?.site }),
    charts.length > 0 && card("Noted numbers", h("div.charts", charts)),
    markTable(heatmap.marks),
  ];
}

function sentence(line) {
  return line.startsWith("  ") ? h("code.message", line) : h("p.message", line);
}

function finding({ fault, lines, charted }, page) {
  const { kind, site, step, rank, phase } = fault;
  const where = h("span.aside", ` on rank ${rank}`, site && phase && `, ${phase}`);
  const heading = h(
    "h1",
    FAULTS[kind] ?? kind,
    site && [" in ", h("code", site)],
    ` at step ${step}`,
  );
  const dumps = fault.dumps ?? [];
  const links = [
    charted && page.link("site", { site, tensor: fault.tensor }, "See its curves"),
    dumps.length === 1 && page.link("dumps", { id: dumps[0] }, "Open the dump"),
    dumps.length > 1 && page.link("dumps", { steps: `${step}-${step + 1}` }, "See the dumps"),
    kind === "recompiles" && page.link("graphs", {}, "See the compilations"),
  ];
  // The heading stands for the first line, and a link for those that name a dump's file.
  const rest = lines
    .slice(1)
    .filter((line) => !page.view || !dumps.some((id) => line.includes(id)));
  const top = h("div.between", h("hgroup", heading, where), page.view && h("div.actions", links));
  return h("section.card.verdict.fault", top, rest.map(sentence));
}

// Curves and histograms, on uPlot.
import { color, extent } from "./colors.js";
import { fill, h } from "./dom.js";
import { NONFINITE, count, numberWithin, span } from "./format.js";
import { MARKS } from "./marks.js";

const HEIGHT = 180;
const FONT = "11px system-ui, sans-serif";
const DASHES = [[], [6, 3], [2, 3]];
const WHOLE = Array.from({ length: 18 }, (_, power) =>
  [1, 2, 5].map((n) => n * 10 ** power),
).flat();

/** The legend: the colour and the dash of each of `lines`. */
export function lineLegend(lines) {
  const key = (line, index) => {
    const style = {
      borderColor: `var(--line-${index % 8})`,
      borderTopStyle: ["solid", "dashed", "dotted"][index % 3],
    };
    return h("span", h("span.stroke", { style }), line.label);
  };
  return h("div.legend", lines.map(key));
}

/**
 * Each of `lines` has a `label`, and `steps`, `values` and `flags` of one length.
 * With `lows` too, it is a band from those up to `values`.
 */
export function curves(page, title, lines, { marks = [], bucket = 1, scale = "auto" } = {}) {
  const steps = [...new Set(lines.flatMap((line) => line.steps))].sort((a, b) => a - b);
  const places = new Map(steps.map((step, index) => [step, index]));
  const spread = (line, list) => {
    const all = Array(steps.length); // uPlot joins a line across a hole, and breaks it at null
    line.steps.forEach((step, index) => (all[places.get(step)] = list[index]));
    return all;
  };
  const finite = (list) => list.map((value) => (Number.isFinite(value) ? value : null));
  const columns = lines.map((line) => spread(line, finite(line.values)));
  const banded = lines.some((line) => line.lows?.some((low, n) => low !== line.values[n]));
  const lows = banded ? lines.map((line) => spread(line, finite(line.lows ?? line.values))) : [];
  const flags = lines.map((line) => spread(line, line.flags));
  const sizes = [...columns, ...lows].flat().filter((value) => value !== null);
  const format = numberWithin(...extent(sizes), 100, 6);
  const magnitudes = Float64Array.from(sizes.filter(Boolean), Math.abs).sort();
  const [least, usual, most] = [0, magnitudes.length >> 2, -1].map((n) => magnitudes.at(n) ?? 0);
  const log = most > 0 && (scale === "log" || (scale === "auto" && most > 300 * usual));
  const describe = (index) => {
    const value = (line, n) => {
      const ends = new Set([lows[n]?.[index], columns[n][index]].filter((end) => end != null));
      const text = [[...ends].map(format).join(" to "), NONFINITE[flags[n][index]]];
      return `${lines.length > 1 ? `${line.label}: ` : ""}${text.filter(Boolean).join(" and ") || "–"}`;
    };
    return `step ${span(steps[index], steps[index] + bucket - 1)} · ${lines.map(value).join(" · ")}`;
  };
  const series = lines.map((_, index) => ({
    stroke: color(`line-${index % 8}`),
    dash: DASHES[index % 3].map((length) => length * devicePixelRatio),
    width: 1.5,
    points: { show: steps.length <= 12, size: 5 },
  }));
  const bands = lows.map((_, index) => ({
    series: [1 + index, 1 + lines.length + index],
    fill: series[index].stroke.replace(")", ", 0.25)"),
  }));
  const worst = steps.map((_, index) => Math.max(...flags.map((line) => line[index] ?? 0)));
  const zoom = ({ select, posToVal }) => {
    const [first, last] = [select.left, select.left + select.width].map((x) =>
      Math.round(posToVal(x, "x")),
    );
    if (select.width > 4)
      page.change({ steps: `${Math.max(first, 0)}-${Math.max(last, 0) + bucket - 1}` });
  };
  const y = log
    ? logarithmic(least, usual, extent(sizes))
    : { scale: most ? {} : { range: [0, 1] } };
  return chart(
    page,
    [title, log && h("span.hint", " log")],
    [steps, ...columns, ...lows],
    describe,
    {
      series: [{}, ...series, ...lows.map((_, index) => ({ ...series[index] }))],
      bands,
      scales: {
        x: { time: false, range: (_, a, b) => [a - bucket / 2, b + bucket / 2] },
        y: y.scale,
      },
      axes: [
        axis({ incrs: WHOLE, values: (_, ticks) => ticks }),
        axis({ size: fitLabels, space: 28, ...y.axis }),
      ],
      cursor: {
        y: false,
        drag: { x: Boolean(page.view), setScale: false },
        sync: {
          key: "steps",
          filters: { pub: (type) => type === "mousemove" || type === "mouseleave" },
        },
      },
      hooks: {
        drawAxes: [(plot) => annotate(plot, steps, worst, bucket, marks)],
        setSelect: [zoom],
      },
    },
  );
}

/** `edges` has one more entry than `counts`. Counts are on a log scale, so that outliers show. */
export function histogram(page, title, { edges, counts }, ownLabel) {
  const label = ownLabel ?? numberWithin(edges[0], edges.at(-1), counts.length, 4);
  const tick = ownLabel ?? numberWithin(edges[0], edges.at(-1), 8);
  const centres = counts.map((_, index) => index + 0.5);
  const describe = (index) =>
    `${label(edges[index])} to ${label(edges[index + 1])}: ${count(counts[index])}`;
  const top = 10 ** Math.ceil(Math.log10(Math.max(...counts) + 1));
  const bars = { fill: color("ramp-2"), width: 0, points: { show: false } };
  return chart(page, title, [centres, counts.map((n) => n || null)], describe, {
    series: [{}, { ...bars, paths: uPlot.paths.bars({ size: [0.9] }) }],
    scales: {
      x: { time: false, range: [0, counts.length] },
      y: { distr: 3, range: () => [0.5, top] },
    },
    axes: [
      axis({
        incrs: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512],
        space: Math.max(70, 30 + 7 * Math.max(...edges.map((edge) => tick(edge).length))),
        values: (_, ticks) => ticks.map((n) => tick(edges[n])),
      }),
      axis({ size: 56, splits: () => decades(1, top), filter: (_, ticks) => ticks }),
    ],
    cursor: { y: false, drag: { x: false } },
  });
}

/** A log scale; with zeros or negative values, one that is linear near zero. */
function logarithmic(least, usual, [low, high]) {
  const most = Math.max(-low, high);
  const floor = 10 ** Math.floor(Math.log10(low > 0 ? least : Math.max(usual, most / 1e12)));
  const filter = (_, ticks) => ticks;
  if (low > 0) {
    const range = [floor, Math.min(Math.max(most * 1.5, floor * 10), Number.MAX_VALUE)];
    return {
      scale: { distr: 3, range: () => range },
      axis: { splits: () => decades(...range), filter },
    };
  }
  const above = decades(floor * 10, most, low < 0 && high > 0 ? 2 : 4);
  const ticks = [...above.map((n) => -n).reverse(), 0, ...above].filter(
    (n) => n >= low && n <= Math.max(high, 0),
  );
  const range = () => [low * 1.5, Math.max(high, 0) * 1.5];
  return { scale: { distr: 4, asinh: floor, range }, axis: { splits: () => ticks, filter } };
}

function decades(low, high, most = 5) {
  const [first, last] = [Math.round(Math.log10(low)), Math.floor(Math.log10(high) + 1e-9)];
  const stride = Math.max(1, Math.ceil((last - first + 1) / most));
  return Array.from(
    { length: Math.floor((last - first) / stride) + 1 },
    (_, n) => 10 ** (first + n * stride),
  );
}

function fitLabels(_, labels) {
  return Math.max(56, ...(labels ?? []).map((label) => 14 + 6.5 * label.length));
}

function axis(own) {
  const rule = { stroke: color("rule"), width: 1 };
  const values = (_, ticks) => ticks.map(numberWithin(ticks[0], ticks.at(-1), ticks.length, 4));
  return {
    stroke: color("faint"),
    font: FONT,
    grid: rule,
    ticks: { show: false },
    size: 26,
    values,
    ...own,
  };
}

/** Shades the steps that are not finite, and draws a line for each mark. */
function annotate(plot, steps, flags, bucket, marks) {
  const { ctx, bbox } = plot;
  const x = (step) => plot.valToPos(step, "x", true);
  const fills = [null, color("inf"), color("nan")];
  ctx.save();
  flags.forEach((flag, index) => {
    if (!flag || flags[index - 1] === flag) return;
    let last = index;
    while (flags[last + 1] === flag) last++;
    const [left, right] = [steps[index] - bucket / 2, steps[last] + bucket / 2]
      .map(x)
      .map(Math.round);
    const width = Math.max(right - left, 2);
    ctx.fillStyle = fills[flag];
    ctx.globalAlpha = 0.14;
    ctx.fillRect(left, bbox.top, width, bbox.height);
    ctx.globalAlpha = 1;
    ctx.fillRect(left, bbox.top + bbox.height, width, 3 * devicePixelRatio);
  });
  Object.assign(ctx, {
    font: `${10 * devicePixelRatio}px sans-serif`,
    textAlign: "center",
    textBaseline: "bottom",
  });
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([3 * devicePixelRatio]);
  for (const mark of marks) {
    const left = Math.round(x(mark.step - (mark.step % bucket))) + 0.5;
    if (left < bbox.left || left > bbox.left + bbox.width) continue;
    ctx.strokeStyle = ctx.fillStyle = color(MARKS[mark.kind].color);
    ctx.stroke(new Path2D(`M${left} ${bbox.top}v${bbox.height}`));
    ctx.fillText(MARKS[mark.kind].sign, left, bbox.top);
  }
  ctx.restore();
}

function chart(page, title, data, describe, options) {
  const readout = h("output.readout");
  const holder = h("div.plot", {
    tabindex: 0,
    role: "application",
    style: { height: `${HEIGHT}px` },
  });
  const heading = h("h3", title);
  holder.ariaLabel = `Chart of ${heading.textContent}. The arrow keys read its values.`;
  // The readout is remembered by its x, since newer data may give that another index.
  const key = holder.ariaLabel;
  const remembered =
    page.memory[key] == null ? -1 : data[0].findLastIndex((x) => x <= page.memory[key]);
  let plot, isReady;
  const read = (index) => {
    page.memory[key] = data[0][index];
    fill(readout, index != null && describe(index));
  };
  const point = (index) => plot.setCursor({ left: plot.valToPos(data[0][index], "x"), top: 1 });
  const ready = () => {
    isReady = true;
    if (page.memory[key] != null) point(data[0].indexOf(page.memory[key]));
  };
  if (remembered >= 0) read(remembered);
  page.whenSized(holder, (width) => {
    const size = { width, height: HEIGHT };
    const setCursor = [({ cursor }) => isReady && read(cursor.idx)];
    const hooks = { ...options.hooks, setCursor, ready: [ready] };
    if (plot) plot.setSize(size);
    else
      plot = new uPlot(
        { ...size, legend: { show: false }, padding: [14, 26, 0, 0], ...options, hooks },
        data,
        holder,
      );
  });
  page.onClear(() => plot?.destroy());
  holder.onfocus = () => (readout.ariaLive = "polite");
  holder.onblur = () => (readout.ariaLive = null);
  holder.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    const from = data[0].indexOf(page.memory[key]);
    const index = Math.max(0, Math.min(data[0].length - 1, from + move));
    if (isReady) point(index);
    read(index);
  };
  return h("figure.chart", h("figcaption", heading), holder, readout);
}

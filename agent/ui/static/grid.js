// A matrix of coloured cells, with a cursor that the pointer and the arrow keys move.
import { color, ramp } from "./colors.js";
import { fill, h } from "./dom.js";
import { NONFINITE, numberWithin } from "./format.js";

const WIDEST_CELL = 80;
const SMALL_CELL = 9;
const MOST_RINGS = 64;
const MOVES = {
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  PageUp: [-10, 0],
  PageDown: [10, 0],
  Home: [0, -Infinity],
  End: [0, Infinity],
};

/**
 * `spec` has `name`, `values` and `flags` by row, a `scale`, `rowHeight`, `rowLabel(row)`,
 * `rows` (their names), `columns` (their numbers), `axis`, and `place(row, column)`, which names a
 * cell. It may have exact `texts` by row, `pins` above columns, `open(row, column)` and
 * `zoom(firstColumn, lastColumn)`.
 */
export function grid(page, spec) {
  const { values, columns, rowHeight } = spec;
  const canvas = h("canvas");
  const ticks = h("div.ticks");
  const readout = h("output.readout", { "aria-live": "polite" });
  const cells = h("div.cells", canvas);
  cells.style.height = `${values.length * rowHeight}px`;
  const labels = values.map((_, row) =>
    h("div", { style: { height: `${rowHeight}px` } }, spec.rowLabel(row)),
  );
  page.whenSized(cells, (width) => {
    paint(canvas, width, spec);
    const stride = roundUp((columns.length * (String(columns.at(-1)).length * 8 + 28)) / width);
    const label = (text, column) =>
      column % stride === 0 && over(h("span", String(text)), column, spec);
    fill(
      ticks,
      columns.map(label),
      spec.pins?.map(({ column, node }) => over(node, column, spec)),
    );
  });
  steer(page, spec, cells, readout);
  const gridTemplateColumns = `fit-content(32%) minmax(0, ${columns.length * WIDEST_CELL}px)`;
  return h(
    "figure.grid",
    h("figcaption", readout, legend(spec)),
    h(
      "div.matrix",
      { style: { gridTemplateColumns } },
      h("div.corner", spec.axis),
      ticks,
      h("div.labels", labels),
      cells,
    ),
  );
}

function over(element, column, { columns }) {
  element.style.left = `${((column + 0.5) / columns.length) * 100}%`;
  return element;
}

function roundUp(least) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(least)));
  return [1, 2, 5, 10].find((digit) => digit * power >= least) * power;
}

function legend({ scale, flags, values }) {
  const format = numberWithin(scale.low, scale.high, 4);
  const stops = scale.stops.map((name) => `var(--${name})`);
  const bar = h("span.ramp", { style: { background: `linear-gradient(to right, ${stops})` } });
  const key = (flag, sign) =>
    flags.some((row) => row.includes(flag)) &&
    h("span", h(`span.key.flag-${flag}`, sign), NONFINITE[flag]);
  const ends = h(
    "span",
    scale.note && `${scale.note}: `,
    format(scale.low),
    bar,
    format(scale.high),
  );
  return h(
    "div.legend",
    values.some((row) => row.some(Number.isFinite)) && ends,
    key(1, "/"),
    key(2, "×"),
  );
}

function paint(canvas, width, { values, flags, columns, scale, rowHeight }) {
  const ratio = Math.min(devicePixelRatio, 2);
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(values.length * rowHeight * ratio);
  const [wide, tall] = [canvas.width / columns.length, canvas.height / values.length];
  const gap = (size) => (size >= SMALL_CELL * ratio ? Math.round(ratio) : 0);
  const context = canvas.getContext("2d");
  const shade = ramp(scale.stops);
  const fills = [null, color("inf"), color("nan")];
  const signs = [null, new Path2D(), new Path2D()];
  values.forEach((row, r) => {
    const y = Math.round(r * tall);
    const height = Math.round((r + 1) * tall) - y - gap(tall);
    row.forEach((value, c) => {
      const flag = flags[r][c];
      if (value === null && !flag) return;
      const x = Math.round(c * wide);
      const breadth = Math.max(1, Math.round((c + 1) * wide) - x - gap(wide));
      context.fillStyle = fills[flag] ?? shade(scale.share(value, row));
      context.fillRect(x, y, breadth, height);
      if (flag)
        sign(signs[flag], flag, x + breadth / 2, y + height / 2, Math.min(breadth, height) / 4);
    });
  });
  context.lineWidth = Math.min(1.25 * ratio, Math.min(wide, tall) / 6);
  for (const [flag, name] of [
    [1, "on-inf"],
    [2, "on-nan"],
  ]) {
    context.strokeStyle = color(name);
    context.stroke(signs[flag]);
  }
  if (Math.min(wide, tall) < SMALL_CELL * ratio) ring(context, flags, wide, tall, ratio);
}

/** A few small cells that are not finite would be missed among thousands, so each gets a ring. */
function ring(context, flags, wide, tall, ratio) {
  const bad = flags.flatMap((row, r) => row.flatMap((flag, c) => (flag ? [[r, c]] : [])));
  if (bad.length > MOST_RINGS) return;
  const rings = new Path2D();
  const [across, down] = [wide / 2 + 8 * ratio, tall / 2 + 8 * ratio];
  for (const [r, c] of bad) {
    const [x, y] = [(c + 0.5) * wide, (r + 0.5) * tall];
    rings.moveTo(x + across, y);
    rings.ellipse(x, y, across, down, 0, 0, 2 * Math.PI);
  }
  for (const [name, width] of Object.entries({ card: 5, nan: 2.5 })) {
    Object.assign(context, { strokeStyle: color(name), lineWidth: width * ratio });
    context.stroke(rings);
  }
}

function sign(path, flag, x, y, reach) {
  for (const side of flag === 2 ? [1, -1] : [1]) {
    path.moveTo(x - reach, y + side * reach);
    path.lineTo(x + reach, y - side * reach);
  }
}

/** Moving reads a cell out. A click or Enter opens it. A drag, or Shift with arrows, zooms. */
function steer(page, spec, cells, readout) {
  const size = [spec.values.length, spec.columns.length];
  const state = (page.memory[spec.name] ??= { at: null, anchor: null });
  // Newer data may add sites and pool steps, so the cursor follows names, not indices.
  if (state.at) {
    const column = (n) =>
      Math.max(
        0,
        spec.columns.findLastIndex((c) => c <= state.columns[n]),
      );
    const moved = (n) => (spec.columns[n] === state.columns[n] ? n : column(n));
    const row = spec.rows.indexOf(state.rows[state.at[0]]);
    state.at = [row < 0 ? state.at[0] : row, moved(state.at[1])];
    if (state.anchor !== null) state.anchor = moved(state.anchor);
  }
  Object.assign(state, { rows: spec.rows, columns: spec.columns });
  const format = numberWithin(spec.scale.low, spec.scale.high, 100, 6);
  const cursor = cells.appendChild(h("div.cursor", { hidden: true }));
  const reach = () => [state.anchor ?? state.at[1], state.at[1]].sort((a, b) => a - b);

  function move(to) {
    const [row, column] = (state.at = to.map((n, axis) =>
      Math.max(0, Math.min(size[axis] - 1, n)),
    ));
    const [first, last] = reach();
    const box = { top: row / size[0], height: 1 / size[0], left: first / size[1] };
    box.width = (last - first + 1) / size[1];
    for (const [side, share] of Object.entries(box)) cursor.style[side] = `${share * 100}%`;
    cursor.hidden = false;
    const [value, kind] = [spec.values[row][column], NONFINITE[spec.flags[row][column]]];
    const text =
      value === null ? (kind ?? "no value") : format(value) + (kind ? `, and ${kind}` : "");
    fill(readout, `${spec.place(row, column)}: `, h("strong", spec.texts?.[row][column] ?? text));
  }

  function choose() {
    const [first, last] = reach();
    state.anchor = null;
    if (first < last) spec.zoom?.(first, last);
    else if (spec.open) spec.open(...state.at);
  }

  function point(event) {
    const { top, left, width, height } = cells.getBoundingClientRect();
    const shares = [(event.clientY - top) / height, (event.clientX - left) / width];
    move(shares.map((share, axis) => Math.floor(share * size[axis])));
  }

  Object.assign(cells, { tabIndex: 0, role: "application" });
  cells.ariaLabel = `${spec.name}. The arrow keys read its cells${spec.open ? "; Enter opens one" : ""}.`;
  cells.onfocus = () => move(state.at ?? [0, 0]);
  cells.onpointermove = point;
  cells.onpointerdown = (event) => {
    if (event.button !== 0) return;
    point(event);
    state.anchor = state.at[1];
    cells.setPointerCapture(event.pointerId);
  };
  cells.onpointerup = () => state.anchor !== null && choose();
  cells.onpointercancel = () => (state.anchor = null);
  cells.onkeydown = (event) => {
    if (event.key === "Enter") return choose();
    if (!MOVES[event.key] || event.altKey || event.metaKey) return;
    event.preventDefault();
    state.anchor = event.shiftKey ? (state.anchor ?? state.at[1]) : null;
    move(state.at.map((n, axis) => n + MOVES[event.key][axis]));
    cursor.scrollIntoView({ block: "nearest" });
  };
  if (state.at) move(state.at);
  else
    fill(
      readout,
      h(
        "span.hint",
        page.view && spec.open
          ? `Click to open${spec.zoom ? ", drag to zoom" : ""}.`
          : "Point at a cell to read it.",
      ),
    );
}

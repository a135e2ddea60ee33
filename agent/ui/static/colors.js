// Scales are one hue that runs from faint to strong, so they read the same with any colour vision.
// What is not finite is orange, and has a shape of its own too.
import { h } from "./dom.js";

/** The value of a colour variable of style.css in the present theme, as a canvas needs it. */
export function color(name) {
  const probe = document.body.appendChild(h("span", { style: { color: `var(--${name})` } }));
  const value = getComputedStyle(probe).color;
  probe.remove();
  return value;
}

/** A function from 0..1 to a colour. */
export function ramp(names) {
  const stops = names.map((name) =>
    color(name)
      .match(/[\d.]+/g)
      .map(Number),
  );
  const shades = Array.from({ length: 256 }, (_, index) => {
    const place = (index / 256) * (stops.length - 1);
    const [from, to] = stops.slice(Math.floor(place));
    return `rgb(${[0, 1, 2].map((c) => Math.round(from[c] + (to[c] - from[c]) * (place % 1)))})`;
  });
  return (share) => shades[Math.max(0, Math.min(255, Math.round(share * 255)))];
}

export const SEQUENTIAL = ["ramp-0", "ramp-1", "ramp-2", "ramp-3"];
export const DIVERGING = ["negative-2", "negative-1", "middle", "ramp-2", "ramp-3"];
export const SCALES = { log: "logarithmic", linear: "linear", site: "each site's own range" };

/** Maps the values of `rows` to 0..1 with `share(value, row)`; `low` and `high` label the ends. */
export function scale(kind, rows) {
  if (kind === "site") {
    const own = new Map(rows.map((row) => [row, scale("linear", [row])]));
    const share = (value, row) => own.get(row).share(value);
    return { share, stops: SEQUENTIAL, low: "site's least", high: "its most" };
  }
  const values = rows.flat().filter(Number.isFinite);
  if (kind === "linear") {
    const [low, high] = extent(values);
    if (low < 0 && high > 0) {
      const most = Math.max(-low, high);
      return { share: (value) => 0.5 + value / most / 2, stops: DIVERGING, low: -most, high: most };
    }
    const share = (value) => (high > low ? (value - low) / (high - low) : high ? 0.5 : 0);
    return { share, stops: SEQUENTIAL, low, high };
  }
  // A few values near zero would otherwise take most of the scale.
  const sizes = Float64Array.from(values.filter(Boolean), Math.abs).sort();
  const [low, high] = [sizes[Math.floor(sizes.length / 100)] ?? 0, sizes.at(-1) ?? 0];
  const [floor, decades] = [Math.log10(low), Math.log10(high) - Math.log10(low)];
  const share = (value) =>
    !value ? 0 : decades ? (Math.log10(Math.abs(value)) - floor) / decades : 0.5;
  return { share, stops: SEQUENTIAL, low, high, note: "log |x|" };
}

export function extent(values) {
  if (!values.length) return [0, 0];
  return [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
}

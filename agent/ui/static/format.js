// Numbers and lists as text.

export const STATISTICS = {
  absmax: "largest magnitude",
  mean: "mean",
  std: "standard deviation",
  l2: "L2 norm",
  min: "minimum",
  max: "maximum",
  zeros: "share of zeros",
  nonfinite: "share of NaN and inf",
};

/** By a cell's flag. Statistics count infinities without their sign. */
export const NONFINITE = [null, "±inf", "NaN"];

/** Rounded to `digits` significant ones, unless it is a whole number that is short enough. */
export function number(value, digits = 4) {
  if (!Number.isFinite(value)) return value ?? "–";
  const [size, rounded] = [Math.abs(value), Number(value.toPrecision(digits))];
  if (Number.isInteger(value) && size < 1e9 && rounded !== value) return String(value);
  if (size === 0 || (size >= 1e-3 && size < 1e5)) {
    return String(size >= 10 ** digits ? Math.round(value) : rounded);
  }
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

/** A `number` with enough digits to tell apart `parts` even steps from `low` to `high`. */
export function numberWithin(low, high, parts, least = 3) {
  const needed = Math.log10((Math.max(-low, high) / (high - low)) * parts) + 1;
  const digits = Number.isFinite(needed) ? Math.min(17, Math.max(least, Math.ceil(needed))) : least;
  return (value) => number(value, digits);
}

export function count(value) {
  return value.toLocaleString("en-US");
}

export function plural(amount, noun) {
  return `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

export function duration(nanoseconds) {
  if (nanoseconds == null) return "–";
  return nanoseconds < 1e9
    ? `${number(nanoseconds / 1e6, 3)} ms`
    : `${number(nanoseconds / 1e9, 3)} s`;
}

export function span(first, last) {
  return first === last ? String(first) : `${first}–${last}`;
}

/** Sorted integers, as "0–3, 7". */
export function ranges(numbers) {
  const spans = [];
  for (const n of numbers) {
    if (spans.at(-1)?.[1] === n - 1) spans.at(-1)[1] = n;
    else spans.push([n, n]);
  }
  return spans.map(([first, last]) => span(first, last)).join(", ");
}

/** "output[logits], call 2", for a row of stats or dumps. */
export function tensor(row) {
  const again = row.phase === "recompute" ? ", recomputed" : "";
  return `${row.tensor}${row.path ? `[${row.path}]` : ""}${again}${row.call ? `, call ${row.call}` : ""}`;
}

export function capital(text) {
  return text[0].toUpperCase() + text.slice(1);
}

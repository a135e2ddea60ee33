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

/** By a cell's flag. */
export const NONFINITE = [null, "inf", "NaN"];

export function number(value, digits = 4) {
  if (!Number.isFinite(value)) return value ?? "–";
  const size = Math.abs(value);
  if (size === 0 || (size >= 1e-3 && size < 1e5)) return String(Number(value.toPrecision(digits)));
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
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

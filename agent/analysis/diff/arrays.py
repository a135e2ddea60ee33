"""Compares two dumped tensors of the same shape, element by element."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from debug_agent.agent.analysis.diff.results import PairVerdict
from debug_agent.protos.tolerances import EXACT, Tolerance

CHUNK = 1 << 20

Array = NDArray[Any]


@np.errstate(all="ignore")
def compare_arrays(
    a: Array, b: Array, tolerance: Tolerance, left_out: Array | None = None
) -> PairVerdict:
    """Checks two norms: the maximum catches one wrong value, the RMS a small error in many."""
    counted = a.size
    if left_out is not None:
        counted -= int(np.broadcast_to(left_out, a.shape).sum())
        a, b = (np.where(left_out, np.zeros((), x.dtype), x) for x in (a, b))
    worst, where, size, clashes, first_clash = 0.0, 0, 0.0, 0, 0
    for start, x, y, clash in _chunks(a, b):
        gaps = np.abs(x - y)
        if gaps.max() > worst:
            worst, where = float(gaps.max()), start + int(gaps.argmax())
        size = max(size, float(np.abs(x).max()), float(np.abs(y).max()))
        if not clashes:
            first_clash = start + int(clash.argmax())
        clashes += int(clash.sum())

    # Divided by the largest value, so that no square overflows or vanishes.
    sums = np.zeros(4)
    for _, x, y, _ in _chunks(a, b) if size else ():
        x, y = x / size, y / size
        sums += [np.vdot(u, v).real for u, v in ((x, x), (y, y), (x, y), (x - y, x - y))]
    aa, bb, ab, gap = map(float, sums)
    cosine = max(-1.0, min(1.0, ab / math.sqrt(aa * bb))) if aa * bb else None
    relative = max(worst / size, math.sqrt(gap / max(aa, bb))) if size else 0.0
    rms_gap, rms = (size * math.sqrt(total / max(counted, 1)) for total in (gap, max(aa, bb)))

    if clashes:
        detail = f"NaN or inf disagree at {clashes} of {counted} values; the first: "
        detail += _values_at(a, b, first_clash)
        return PairVerdict("dumps", "nonfinite", detail, worst, relative, cosine, inexact=True)
    rtol, atol = tolerance
    if worst > atol + rtol * size or rms_gap > atol + rtol * rms:
        detail = f"the largest gap: {_values_at(a, b, where)}"
        return PairVerdict("dumps", "values", detail, worst, relative, cosine, inexact=True)
    if tolerance == EXACT and a.dtype.kind in "iu" and (unequal := a != b).any():
        detail = _values_at(a, b, int(unequal.argmax()))  # too large for float64 to tell apart
        return PairVerdict("dumps", "values", detail, cosine=cosine, inexact=True)
    return PairVerdict("dumps", None, "", worst, relative, cosine, inexact=worst > 0)


def summarize(array: Array) -> dict[str, float]:
    """Computes the columns of a `stats` row, to compare a dump with a side that has no dump."""
    values = np.asarray(np.abs(array) if array.dtype.kind == "c" else array, np.float64).ravel()
    finite = values[np.isfinite(values)]
    nan = int(np.isnan(values).sum())
    counts = {"numel": values.size, "nan": nan, "inf": values.size - finite.size - nan}
    if not finite.size:
        return counts | dict.fromkeys(("min", "max", "mean", "std", "l2"), math.nan)
    low, high = float(finite.min()), float(finite.max())
    finite /= (size := max(-low, high) or 1.0)
    moments = {"mean": finite.mean(), "std": finite.std(), "l2": np.linalg.norm(finite)}
    return counts | {"min": low, "max": high} | {k: size * float(v) for k, v in moments.items()}


def _chunks(a: Array, b: Array) -> Iterator[tuple[int, Array, Array, Array]]:
    """Yields each chunk's offset, both sides in double precision, and a mask of NaN/inf mismatches.
    Non-finite values and shared attention-mask fill values are set to 0."""
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    # An additive mask's fill value would dwarf every other in both norms.
    fill = 6e4 if np.float16 in (a.dtype, b.dtype) else 1e9
    flat_a, flat_b = a.ravel(), b.ravel()
    for start in range(0, a.size, CHUNK):
        x, y = (flat[start : start + CHUNK].astype(wide) for flat in (flat_a, flat_b))
        equal = x == y
        special = ~(np.isfinite(x) & np.isfinite(y))
        clash = special & ~(equal | (np.isnan(x) & np.isnan(y)))
        ignored = special | (equal & (x.real <= -fill))
        x[ignored] = y[ignored] = 0
        yield start, x, y, clash


def _values_at(a: Array, b: Array, position: int) -> str:
    index = np.unravel_index(position, a.shape)
    return f"{a[index]!s} against {b[index]!s} at {list(map(int, index))}"

"""A dumped tensor made small enough to draw: histograms, and a plane of it."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from debug_agent.agent.errors import AgentError

BINS = 64
MOST_ROWS, MOST_COLUMNS = 96, 192
CHUNK = 1 << 20

_LEAST_EXPONENT = -1074
_NUMBER = r"\s*([+-]?[0-9]{1,18})?\s*"
_PART = re.compile(f"{_NUMBER}(?:(:){_NUMBER}(?::{_NUMBER})?)?")


def summary(array: NDArray[Any]) -> dict[str, Any]:
    """Counts, and histograms of the finite values and of their magnitudes in powers of two."""
    counts = dict.fromkeys(["nan", "inf", "zeros"], 0)
    low, high, first = math.inf, -math.inf, None
    exponents = np.zeros(1024 - _LEAST_EXPONENT, int)
    for start, values in _chunks(array):
        is_finite = np.isfinite(values)
        finite, nan = values[is_finite], int(np.isnan(values).sum())
        counts["nan"] += nan
        counts["inf"] += len(values) - len(finite) - nan
        counts["zeros"] += int((finite == 0).sum())
        if first is None and len(finite) < len(values):
            first = [int(n) for n in np.unravel_index(start + is_finite.argmin(), array.shape)]
        low, high = finite.min(initial=low), finite.max(initial=high)
        powers = np.frexp(finite[finite != 0])[1] - 1 - _LEAST_EXPONENT
        exponents += np.bincount(powers, minlength=len(exponents))
    answer = {"numel": array.size, **counts, "first_nonfinite": first}
    if low > high:
        return answer | {"min": None, "max": None, "histogram": None, "magnitudes": None}
    magnitudes = None
    if len(used := np.flatnonzero(exponents)):
        edges = np.arange(used[0], used[-1] + 2) + _LEAST_EXPONENT
        magnitudes = {"edges": edges.tolist(), "counts": exponents[used[0] : used[-1] + 1].tolist()}
    low, high = float(low), float(high)
    histogram = _histogram(array, low, high)
    return answer | {"min": low, "max": high, "histogram": histogram, "magnitudes": magnitudes}


def default_index(shape: Sequence[int], through: Sequence[int] | None) -> str:
    """The last two axes, and for the others the place of `through`."""
    fixed = [str(n) for n in (through or [0] * len(shape))[:-2]]
    return ", ".join(fixed + [":"] * min(2, len(shape)))


def plane(array: NDArray[Any], index: str) -> dict[str, Any]:
    """`array[index]`. If it is large, a cell is the value of its block that is furthest from 0.

    `rows` and `columns` say where each block starts, along the array's own axes.
    """
    parts = _parse(index, array.shape)
    kept = [
        range(n)[part]
        for n, part in zip(array.shape, parts, strict=True)
        if isinstance(part, slice)
    ]
    if len(kept) > 2:
        raise AgentError(f"[{index}] leaves {len(kept)} axes; give a number for all but two")
    rows, columns = [range(1)] * (2 - len(kept)) + kept
    if not rows or not columns:
        raise AgentError(f"[{index}] holds no value of a tensor of shape {list(array.shape)}")
    chosen = np.asarray(array[parts]).reshape(len(rows), len(columns))
    tall, wide = math.ceil(len(rows) / MOST_ROWS), math.ceil(len(columns) / MOST_COLUMNS)
    starts = np.arange(0, len(columns), wide)
    values, flags = [], []
    for top in range(0, len(rows), tall):
        band = _real(chosen[top : top + tall])
        flag = np.where(np.isnan(band).any(0), 2, np.isinf(band).any(0))
        flags.append(np.maximum.reduceat(flag, starts).tolist())
        band[np.isinf(band)] = np.nan
        low, high = (pool.reduceat(pool.reduce(band), starts) for pool in (np.fmin, np.fmax))
        values.append(
            [None if math.isnan(v) else float(v) for v in np.where(high >= -low, high, low)]
        )
    return {
        "index": index,
        "fixed": [None if isinstance(part, slice) else part for part in parts],
        "rows": list(rows[::tall]),
        "columns": list(columns[::wide]),
        "block": [tall, wide],
        "values": values,
        "flags": flags,
    }


def _parse(index: str, shape: Sequence[int]) -> tuple[int | slice, ...]:
    texts = index.strip().removeprefix("[").removesuffix("]").split(",") if index else []
    if len(texts) > len(shape):
        raise AgentError(f"[{index}] names {len(texts)} axes, and the shape is {list(shape)}")
    parts: list[int | slice] = []
    for text, size in zip(texts, shape, strict=False):
        found = _PART.fullmatch(text)
        if found is None or not (found[1] or found[2]) or int(found[4] or 1) == 0:
            raise AgentError(f"bad index {text.strip()!r}; write it as for NumPy: 0, :, 10:20")
        start, stop, stride = (int(n) if n else None for n in found.group(1, 3, 4))
        if found[2] or start is None:
            parts.append(slice(start, stop, stride))
        elif -size <= start < size:
            parts.append(start % size)
        else:
            raise AgentError(f"index {start} is outside an axis of size {size}")
    return (*parts, *[slice(None)] * (len(shape) - len(parts)))


def _histogram(array: NDArray[Any], low: float, high: float) -> dict[str, Any]:
    # In units of the largest value, since `high - low` can overflow.
    scale = max(-low, high) or 1.0
    first, width = low / scale, high / scale - low / scale
    bins = BINS if width else 1
    counts = np.zeros(bins, int)
    for _, values in _chunks(array):
        places = (values[np.isfinite(values)] / scale - first) / (width or 1) * bins
        counts += np.bincount(places.astype(int).clip(0, bins - 1), minlength=bins)
    edges = np.linspace(first, high / scale, bins + 1) * scale
    return {"edges": edges.tolist(), "counts": counts.tolist()}


def _chunks(array: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.float64]]]:
    flat = array.reshape(-1)
    return ((start, _real(flat[start : start + CHUNK])) for start in range(0, flat.size, CHUNK))


def _real(array: NDArray[Any]) -> NDArray[np.float64]:
    """A copy. Complex numbers count by their magnitude."""
    with np.errstate(all="ignore"):
        if array.dtype.kind == "c":
            return np.abs(array.astype(np.complex128))
        return array.astype(np.float64)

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
    counts = dict.fromkeys(["nan", "inf", "negative_inf", "zeros"], 0)
    low, high, first = math.inf, -math.inf, None
    exponents = np.zeros(1024 - _LEAST_EXPONENT, int)
    for start, values in _chunks(array):
        is_finite = np.isfinite(values)
        finite, nan = values[is_finite], int(np.isnan(values).sum())
        counts["nan"] += nan
        counts["inf"] += len(values) - len(finite) - nan
        counts["negative_inf"] += int(np.isneginf(values).sum())
        counts["zeros"] += int((finite == 0).sum())
        if first is None and len(finite) < len(values):
            first = [int(n) for n in np.unravel_index(start + is_finite.argmin(), array.shape)]
        low, high = finite.min(initial=low), finite.max(initial=high)
        powers = np.frexp(finite[finite != 0])[1] - 1 - _LEAST_EXPONENT
        exponents += np.bincount(powers, minlength=len(exponents))
    answer: dict[str, Any] = {"numel": array.size, **counts, "first_nonfinite": first}
    if low > high:
        return answer | {"min": None, "max": None, "histogram": None, "magnitudes": None}
    magnitudes = None
    if len(used := np.flatnonzero(exponents)):
        edges = np.arange(used[0], used[-1] + 2) + _LEAST_EXPONENT
        magnitudes = {"edges": edges.tolist(), "counts": exponents[used[0] : used[-1] + 1].tolist()}
    low, high = float(low), float(high)
    histogram = _histogram(array, low, high)
    answer["exact"] = _exact_ends(array, low, high)
    return answer | {"min": low, "max": high, "histogram": histogram, "magnitudes": magnitudes}


def count_nonfinite(array: NDArray[Any]) -> tuple[int, int]:
    """The numbers of NaNs and of infinities."""
    counts = [(np.isnan(values).sum(), np.isinf(values).sum()) for _, values in _chunks(array)]
    return sum(int(nan) for nan, _ in counts), sum(int(inf) for _, inf in counts)


def default_index(shape: Sequence[int], through: Sequence[int] | None) -> str:
    """An index that keeps the last two axes whole, and passes through the element `through`."""
    fixed = [str(n) for n in (through or [0] * len(shape))[:-2]]
    return ", ".join(fixed + [":"] * min(2, len(shape)))


def plane(array: NDArray[Any], index: str) -> dict[str, Any]:
    """`array[index]`. If it is large, a cell is the value of its block that is furthest from 0.

    `rows` and `columns` say where each block starts, along the array's own axes. `texts` are
    the cells as NumPy prints them, since a JSON number cannot hold every 64-bit integer.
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
    bands = [_pool(chosen[top : top + tall], wide) for top in range(0, len(rows), tall)]
    values, flags, texts = map(list, zip(*bands, strict=True))
    return {
        "index": index,
        "fixed": [None if isinstance(part, slice) else part for part in parts],
        "rows": list(rows[::tall]),
        "columns": list(columns[::wide]),
        "block": [tall, wide],
        "strides": [rows.step, columns.step],
        "stops": [rows.stop, columns.stop],
        "values": values,
        "flags": flags,
        "texts": texts,
    }


def _pool(band: NDArray[Any], wide: int) -> tuple[list[float | None], list[int], list[str]]:
    """The value, the flag and the text of each block of `wide` columns."""
    real, starts = _real(band), np.arange(0, band.shape[1], wide)
    masks = {"NaN": np.isnan(real), "inf": real == np.inf, "-inf": real == -np.inf}
    found = {name: np.logical_or.reduceat(mask.any(0), starts) for name, mask in masks.items()}
    sizes = np.where(np.isfinite(real), np.abs(real), -1)
    best_rows, best_sizes = sizes.argmax(0), sizes.max(0)
    values, flags, texts = [], [], []
    for block, start in enumerate(starts):
        column = start + best_sizes[start : start + wide].argmax()
        place, any_finite = (best_rows[column], column), best_sizes[column] >= 0
        kinds = [name for name in masks if found[name][block]]
        values.append(float(real[place]) if any_finite else None)
        flags.append(2 if "NaN" in kinds else 1 if kinds else 0)
        texts.append(", and ".join([str(band[place]), *kinds] if any_finite else kinds))
    return values, flags, texts


def _parse(index: str, shape: Sequence[int]) -> tuple[int | slice, ...]:
    inside = index.strip().removeprefix("[").removesuffix("]").rstrip().removesuffix(",")
    texts = [text.strip() for text in inside.split(",")] if index else []
    texts = [text for text in texts if text != "None"]  # a new axis of size 1 changes no plane
    if "..." in texts:
        at = texts.index("...")
        texts[at : at + 1] = [":"] * (len(shape) - len(texts) + 1)
    if len(texts) > len(shape):
        raise AgentError(f"[{index}] names {len(texts)} axes, and the shape is {list(shape)}")
    parts: list[int | slice] = []
    for text, size in zip(texts, shape, strict=False):
        found = _PART.fullmatch(text)
        if found is None or not (found[1] or found[2]) or int(found[4] or 1) == 0:
            raise AgentError(
                f"bad index {text!r}; write it as for NumPy, with integers, ranges and "
                "at most one ellipsis: 0, ..., 10:20"
            )
        start, stop, stride = (int(n) if n else None for n in found.group(1, 3, 4))
        if found[2] or start is None:
            parts.append(slice(start, stop, stride))
        elif -size <= start < size:
            parts.append(start % size)
        else:
            raise AgentError(f"index {start} is outside an axis of size {size}")
    return (*parts, *[slice(None)] * (len(shape) - len(parts)))


def _exact_ends(array: NDArray[Any], low: float, high: float) -> list[str]:
    """The least and the largest finite value, as NumPy prints them in the array's own type."""
    if array.dtype.kind in "iub":
        return [str(array.min()), str(array.max())]
    own_type = float if array.dtype.kind == "c" else array.dtype.type
    return [str(own_type(low)), str(own_type(high))]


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

"""Compares tensors by their statistics: one pair, or whole columns of pairs at once.

Min and max cannot differ by more than the largest elementwise error, nor mean, std and RMS by more
than the errors' RMS. So the tolerances for dumps apply here too: statistics can miss a real
difference, but never report a false one.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

NAMES = ("min", "max", "mean", "std", "rms")

Figures = Mapping[str, Any]
"""The numeric columns of `stats`, as floats or arrays of them, with NaN for null."""


class Gaps(NamedTuple):
    nonfinite: NDArray[np.bool_]
    """Whether the counts of NaN or of inf differ."""
    beyond: NDArray[np.bool_]
    """Whether any statistic is out of tolerance."""
    a: NDArray[np.float64]
    b: NDArray[np.float64]
    absolute: NDArray[np.float64]
    relative: NDArray[np.float64]
    """`a`, `b`, `absolute` and `relative` have a row for each statistic in `NAMES`."""


def summing_noise(dtype_a: str, dtype_b: str) -> float:
    """The relative error to expect from summing one tensor in another order, or on a device."""
    return 1e-12 if dtype_a == dtype_b == "float64" else 1e-5


@np.errstate(all="ignore")
def gaps(a: Figures, b: Figures, rtol: ArrayLike, atol: ArrayLike, noise: ArrayLike) -> Gaps:
    x, y = _stack(a), _stack(b)
    magnitudes = np.maximum(np.abs(x), np.abs(y))
    peak, rms = magnitudes[:2].max(axis=0), magnitudes[4]
    sizes = np.array([peak, peak, rms, rms, rms])
    loose = np.maximum(rtol, noise)
    absolute = np.nan_to_num(np.abs(x - y), posinf=np.inf)
    beyond = absolute > np.asarray(atol) + np.array([rtol, rtol, loose, loose, loose]) * sizes
    nonfinite = np.not_equal(a["nan"], b["nan"]) | np.not_equal(a["inf"], b["inf"])
    return Gaps(nonfinite, beyond.any(axis=0), x, y, absolute, np.nan_to_num(absolute / sizes))


def _stack(figures: Figures) -> NDArray[np.float64]:
    rms = figures["l2"] / np.sqrt(figures["numel"] - figures["nan"] - figures["inf"])
    return np.array([*(figures[name] for name in NAMES[:-1]), rms], np.float64)

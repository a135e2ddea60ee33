"""Histograms with fixed bins, so that those of shards, calls and steps merge exactly.

Floats are counted by sign and power of two. A bin is named by its edge furthest from zero, and
includes that edge: bin 4 is (2, 4], and bin -4 is [-4, -2). A cast rounds the tie at half the
smallest subnormal to zero, so with this choice no bin straddles a format's limit of underflow.
Bin 0 holds the zeros. The smallest and largest bins also hold whatever lies beyond them.

Integers and booleans are counted by value. Bin -1 holds all negative values, and bin `VALUES` all
from `VALUES` up.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from debug_agent.protos.summary import HAS_HISTOGRAM, LAYOUT, Summary

MIN_EXPONENT, MAX_EXPONENT = -126, 128
VALUES = 512

# ---- What kernels count in. adapters/native/statistics.h has the same numbers.

FLOAT_CELLS = 512
"""A finite float other than zero is counted in the cell `(bits - 1) >> 23`, where `bits` are those
of the float32 that it becomes when rounded away from zero. Cells 255 and 511 stay unused."""
VALUE_CELLS = VALUES + 2
"""These follow the float cells: one for negative integers, one for each value, one for the rest."""
CELL_BITS = 16
"""A packed histogram is a packed `Summary`, followed by `count << CELL_BITS | cell` as a
little-endian int64 for each cell that is not empty."""

_POWERS = np.append(np.ldexp(1.0, np.arange(MIN_EXPONENT, MAX_EXPONENT + 1)), np.nan)
BIN_OF_CELL = np.concatenate([_POWERS, -_POWERS, np.arange(-1.0, VALUES + 1)])


def pack(summary: Summary, counts: ArrayLike, *, by_value: bool) -> bytes:
    """From the counts in the `VALUE_CELLS`, or else in the `FLOAT_CELLS`. If they do not add up,
    as after a fault on a device, the result is only the packed `summary`."""
    dense = np.asarray(counts, "<i8")[:VALUE_CELLS]
    if dense.sum() != summary.numel - summary.nan - summary.inf - summary.zeros * (not by_value):
        return summary.pack()
    cells = np.flatnonzero(dense)
    entries: NDArray[np.int64] = dense[cells] << CELL_BITS | cells + FLOAT_CELLS * by_value
    return summary._replace(flags=summary.flags | HAS_HISTOGRAM).pack() + entries.tobytes()


def unpack_cells(entries: bytes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The cells and their counts, from what follows the `Summary` in a packed histogram."""
    words = np.frombuffer(entries, "<i8")
    return words & ((1 << CELL_BITS) - 1), words >> CELL_BITS


def are_cells(histograms: Sequence[bytes]) -> bool:
    """Whether each of these is fit for `unpack_cells`, and has only known cells."""
    if any(len(entries) % 8 or len(entries) > 8 * VALUE_CELLS for entries in histograms):
        return False
    cells, counts = unpack_cells(b"".join(histograms))
    known = (cells < len(BIN_OF_CELL)).all() and not np.isnan(BIN_OF_CELL[cells]).any()
    return bool(known and (counts > 0).all())


def counts_by_value(dtype: str) -> bool:
    return "float" not in dtype


# ---- What can be learnt from one.


class Format(NamedTuple):
    """A narrow float type, under rounding to the nearest value with ties to even."""

    largest: float
    rounds_to_zero: float
    """The largest magnitude that becomes zero."""
    stays_finite: float
    """The largest magnitude that rounds to `largest` or less."""


FORMATS = {
    "float16": Format(65504.0, 2.0**-25, math.nextafter(65520.0, 0)),
    "e4m3": Format(448.0, 2.0**-10, 464.0),
    "e5m2": Format(57344.0, 2.0**-17, math.nextafter(61440.0, 0)),
}
"""`e4m3` is float8_e4m3fn."""


class Share(NamedTuple):
    """A fraction of the finite values other than zero. The truth lies between `low` and `high`,
    which differ only if a limit falls inside a bin. All are NaN if there are no such values."""

    low: float
    high: float
    estimate: float
    """Takes that bin's magnitudes to be spread evenly on a logarithmic axis."""


_NO_SHARE = Share(math.nan, math.nan, math.nan)


@dataclass(frozen=True, eq=False)
class Histogram:
    bins: NDArray[np.float64]
    """Those that are not empty, in ascending order."""
    counts: NDArray[np.int64]
    by_value: bool
    nan: int = 0
    inf: int = 0
    min: float = math.nan
    max: float = math.nan
    """The extremes of the finite values; NaN if there are none."""

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Histogram":
        """From a row of `histograms` or `merged_histograms`."""
        low, high = (math.nan if row[end] is None else row[end] for end in ("min", "max"))
        bins, counts = np.array(row["bins"], np.float64), np.array(row["counts"], np.int64)
        return cls(bins, counts, counts_by_value(row["dtype"]), row["nan"], row["inf"], low, high)

    @classmethod
    def unpack(cls, packed: bytes, dtype: str) -> "Histogram":
        summary, by_value = Summary.unpack(packed), counts_by_value(dtype)
        cells, counts = unpack_cells(packed[LAYOUT.size :])
        bins = BIN_OF_CELL[cells]
        if summary.zeros and not by_value:
            bins, counts = np.append(bins, 0.0), np.append(counts, summary.zeros)
        order = np.argsort(bins)
        extremes = summary.min, summary.max
        return cls(bins[order], counts[order], by_value, summary.nan, summary.inf, *extremes)

    @classmethod
    def merge(cls, histograms: Iterable["Histogram"]) -> "Histogram":
        """The histogram of all their values together."""
        parts = list(histograms)
        if len({part.by_value for part in parts}) != 1:
            raise ValueError("merge takes one or more histograms, all of floats or all of integers")
        bins, places = np.unique(np.concatenate([p.bins for p in parts]), return_inverse=True)
        counts = np.zeros(len(bins), np.int64)
        np.add.at(counts, places, np.concatenate([part.counts for part in parts]))
        nan, inf = sum(part.nan for part in parts), sum(part.inf for part in parts)
        low, high = np.fmin.reduce([p.min for p in parts]), np.fmax.reduce([p.max for p in parts])
        return cls(bins, counts, parts[0].by_value, nan, inf, float(low), float(high))

    @property
    def absmax(self) -> float:
        return max(-self.min, self.max)

    def load(self, experts: int | None = None) -> NDArray[np.int64]:
        """How often each of 0 to `experts - 1` occurs. Other values, such as -1, are left out.

        By default the largest value is taken for the last expert. That misses idle experts beyond
        it, so give their number, or take it from a histogram that is merged over many steps. Empty
        for floats, and if an expert's count is hidden in the bin `VALUES`.
        """
        if experts is None:
            experts = int(self.max) + 1 if self.max >= 0 else 0
        if not self.by_value or experts > VALUES:
            return np.zeros(0, np.int64)
        load, inside = np.zeros(experts, np.int64), (self.bins >= 0) & (self.bins < experts)
        load[self.bins[inside].astype(np.intp)] = self.counts[inside]
        return load

    def imbalance(self, experts: int | None = None) -> float:
        """The busiest expert's `load` over the mean: 1 if even, `experts` if one expert takes all.
        NaN if there is no load."""
        load = self.load(experts)
        return float(load.max() / load.mean()) if load.any() else math.nan

    def underflow(self, target: str, *, scaled: bool = False) -> Share:
        """The share that a cast to one of `FORMATS` would turn into zero.

        If `scaled`, the values are first multiplied so that the largest magnitude becomes the
        format's largest, as in per-tensor scaling. Without that the answer is exact.
        """
        limits = FORMATS[target]
        unit = self.absmax / limits.largest if scaled else 1.0
        return self._share(limits.rounds_to_zero * unit, above=False)

    def overflow(self, target: str, *, scaled: bool = False) -> Share:
        """The share that would round past the format's largest value: none if `scaled`."""
        return self._share(math.inf if scaled else FORMATS[target].stays_finite, above=True)

    def _share(self, limit: float, *, above: bool) -> Share:
        """Of the magnitudes that are above `limit`, or else at most `limit`."""
        nonzero = self.bins != 0
        if self.by_value or not nonzero.any():
            return _NO_SHARE
        tops, counts = np.abs(self.bins[nonzero]), self.counts[nonzero]
        bottoms = np.where(tops > 2.0**MIN_EXPONENT, tops / 2, 0)
        # The extremes are known, and they narrow the outermost bin of each sign.
        extremes = np.where(self.bins[nonzero] < 0, -self.min, self.max)
        tops = np.where(tops < 2.0**MAX_EXPONENT, np.minimum(tops, extremes), extremes)
        cut = (bottoms < limit) & (limit < tops)
        total, within, unsure = counts.sum(), counts[tops <= limit].sum(), counts[cut].sum()
        start = np.log2(np.maximum(bottoms[cut], limit / 2))
        guessed = (counts[cut] * (np.log2(limit or 1) - start) / (np.log2(tops[cut]) - start)).sum()
        found = within, within + unsure, within + guessed
        if above:
            found = total - found[1], total - found[0], total - found[2]
        return Share(*(float(count / total) for count in found))

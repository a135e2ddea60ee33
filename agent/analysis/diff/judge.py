"""Compares paired tensors by the best data both sides have: dumps, checksums or statistics."""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from debug_agent.agent.analysis.diff import figures, masks, splits
from debug_agent.agent.analysis.diff.arrays import compare_arrays, summarize
from debug_agent.agent.analysis.diff.results import Basis, Cause, PairVerdict
from debug_agent.agent.analysis.diff.sides import FIGURES, Array, Row, Side
from debug_agent.protos.tolerances import EXACT, Tolerance, Tolerances

Mask = NDArray[np.bool_]


class Screening(NamedTuple):
    """Masks of the pairs that are within tolerance and need no individual comparison."""

    same_checksum: Mask
    close_statistics: Mask
    other_checksum: Mask


@dataclass(frozen=True)
class PairComparer:
    a: Side
    b: Side
    tolerances: Tolerances
    any_layout: bool

    def screen(self, pairs: pa.Table) -> Screening:
        """A vectorized first pass. It never accepts a pair that `judge` would reject."""
        flat = pairs.flatten()

        def holds(condition: pa.ChunkedArray) -> Mask:
            return np.asarray(condition.fill_null(False).to_numpy(), bool)

        def texts(name: str) -> tuple[pa.ChunkedArray, ...]:
            return tuple(flat[f"{side}.{name}"] for side in "ab")

        def numbers(side: str) -> figures.Figures:
            return {n: np.asarray(flat[f"{side}.{n}"].to_numpy(), np.float64) for n in FIGURES}

        dtypes = pc.binary_join_element_wise(*texts("dtype"), " ").combine_chunks()
        kinds = dtypes.dictionary_encode()
        limits = [
            (*self.tolerances.between(*kind.split()), figures.summing_noise(*kind.split()))
            for kind in kinds.dictionary.to_pylist()
        ]
        rtol, atol, noise = np.array(limits)[kinds.indices.to_numpy()].T
        gaps = figures.gaps(numbers("a"), numbers("b"), rtol, atol, noise)

        shapes = (pc.binary_join(s.cast(pa.list_(pa.string())), " ") for s in texts("shape"))
        dumped = holds(pc.and_(*(pieces.is_valid() for pieces in texts("pieces"))))
        plain = holds(pc.equal(*shapes)) & holds(pc.and_(*texts("measured"))) & ~dumped
        same_dtype = holds(pc.equal(*texts("dtype")))
        same = same_dtype & holds(pc.equal(*texts("checksum")))
        other = same_dtype & holds(pc.not_equal(*texts("checksum")))
        passes = plain & ~gaps.beyond & ~gaps.nonfinite & ~(other & (rtol == 0) & (atol == 0))
        return Screening(passes & same, passes & ~same, passes & other)

    def judge(self, a: Row, b: Row, padding: Mask | None = None) -> PairVerdict | None:
        """Compares one pair. None if a side has neither complete statistics nor a complete dump.

        Dumps are compared without the positions where `padding`, which broadcasts, is true.
        """
        tolerance = self.tolerances.between(a["dtype"], b["dtype"])
        dumped = bool(a["pieces"] and b["pieces"])
        alike = a["shape"] == b["shape"]
        if not alike and not (self.any_layout and math.prod(a["shape"]) == math.prod(b["shape"])):
            detail = f"the shapes are {a['shape']} and {b['shape']}"
            return PairVerdict("dumps" if dumped else "statistics", "shape", detail, inexact=True)
        x = self.a.load(a) if (dumped and alike) or not a["measured"] else None
        y = self.b.load(b) if (dumped and alike) or not b["measured"] else None
        if x is not None and y is not None and alike:
            x, y = masks.in_one_form(x, y)
            orders = product(splits.orders(self.a, a, x), splits.orders(self.b, b, y))
            verdicts = (compare_arrays(u, v, tolerance, padding) for u, v in orders)
            return min(verdicts, key=lambda each: (each.cause is not None, each.rel_error or 0))
        if alike and masks.allow_equally_many(a, b):
            return PairVerdict("statistics")
        ours, theirs = _figures(a, x), _figures(b, y)
        if ours is None or theirs is None:
            return None
        summed = alike and a["dtype"] == b["dtype"] and a["checksum"] and b["checksum"]
        same = a["checksum"] == b["checksum"] if summed else None
        noise = figures.summing_noise(a["dtype"], b["dtype"])
        return _by_figures(ours, theirs, same, tolerance, noise)


def _figures(row: Row, dump: Array | None) -> figures.Figures | None:
    if row["measured"]:
        return {name: math.nan if row[name] is None else row[name] for name in FIGURES}
    return None if dump is None else summarize(dump)


def _by_figures(
    a: figures.Figures, b: figures.Figures, same: bool | None, tolerance: Tolerance, noise: float
) -> PairVerdict:
    """`same` is whether the checksums match, or None if they cannot be compared."""
    gaps = figures.gaps(a, b, *tolerance, noise)
    basis: Basis = "statistics"
    cause: Cause | None = None
    detail = ""
    if gaps.nonfinite:
        cause = "nonfinite"
        detail = f"{a['nan']} NaN and {a['inf']} inf against {b['nan']} NaN and {b['inf']} inf"
    elif gaps.beyond:
        worst = int(gaps.relative.argmax())
        cause = "values"
        detail = f"{figures.NAMES[worst]} is {gaps.a[worst]:z.9g} against {gaps.b[worst]:z.9g}"
    elif same:
        return PairVerdict("checksums", abs_error=0.0, rel_error=0.0)
    elif same is False and tolerance == EXACT:
        basis, cause = "checksums", "checksum"
        detail = "the checksums differ; the statistics agree, so the values may be in another order"
    errors = float(gaps.absolute.max()), float(gaps.relative.max())
    return PairVerdict(basis, cause, detail, *errors, inexact=cause is not None or same is False)

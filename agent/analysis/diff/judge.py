"""Judges aligned tensors on the best evidence that both sides have."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from debug_agent.agent.analysis.diff import figures
from debug_agent.agent.analysis.diff.arrays import compare_arrays, summarize
from debug_agent.agent.analysis.diff.results import Basis, Cause, Verdict
from debug_agent.agent.analysis.diff.sides import FIGURES, Side
from debug_agent.agent.analysis.diff.tolerances import EXACT, Tolerance, Tolerances
from debug_agent.agent.errors import StoreError

log = logging.getLogger("debug_agent.diff")

Row = Mapping[str, Any]
Mask = NDArray[np.bool_]


class Screening(NamedTuple):
    """The pairs that pass with no closer look."""

    same_checksum: Mask
    close_statistics: Mask
    other_checksum: Mask


@dataclass(frozen=True)
class Judge:
    a: Side
    b: Side
    tolerances: Tolerances
    any_layout: bool

    def screen(self, pairs: pa.Table) -> Screening:
        """Settles most pairs in bulk. It never passes one that `judge` would not."""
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

    def judge(self, a: Row, b: Row) -> Verdict | None:
        """None if a side has neither whole statistics nor a whole dump."""
        tolerance = self.tolerances.between(a["dtype"], b["dtype"])
        dumped = bool(a["pieces"] and b["pieces"])
        alike = a["shape"] == b["shape"]
        if not alike and not (self.any_layout and math.prod(a["shape"]) == math.prod(b["shape"])):
            detail = f"the shapes are {a['shape']} and {b['shape']}"
            return Verdict("dumps" if dumped else "statistics", "shape", detail, inexact=True)
        x = _load(self.a, a) if (dumped and alike) or not a["measured"] else None
        y = _load(self.b, b) if (dumped and alike) or not b["measured"] else None
        if x is not None and y is not None and alike:
            return compare_arrays(x, y, tolerance)
        ours, theirs = _figures(a, x), _figures(b, y)
        if ours is None or theirs is None:
            return None
        summed = alike and a["dtype"] == b["dtype"] and a["checksum"] and b["checksum"]
        same = a["checksum"] == b["checksum"] if summed else None
        noise = figures.summing_noise(a["dtype"], b["dtype"])
        return _by_figures(ours, theirs, same, tolerance, noise)


def _load(side: Side, row: Row) -> NDArray[Any] | None:
    try:
        return side.load(row) if row["pieces"] else None
    except StoreError as error:
        log.warning("leaving out a dump of %s: %s", row["site"], error)
        return None


def _figures(row: Row, dump: NDArray[Any] | None) -> figures.Figures | None:
    if row["measured"]:
        return {name: math.nan if row[name] is None else row[name] for name in FIGURES}
    return None if dump is None else summarize(dump)


def _by_figures(
    a: figures.Figures, b: figures.Figures, same: bool | None, tolerance: Tolerance, noise: float
) -> Verdict:
    """`same` says whether the checksums are, if there are two to compare."""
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
        detail = f"{figures.NAMES[worst]} is {gaps.a[worst]:.9g} against {gaps.b[worst]:.9g}"
    elif same:
        return Verdict("checksums", abs_error=0.0, rel_error=0.0)
    elif same is False and tolerance == EXACT:
        basis, cause = "checksums", "checksum"
        detail = "the checksums differ; the statistics agree, so the values may be in another order"
    errors = float(gaps.absolute.max()), float(gaps.relative.max())
    return Verdict(basis, cause, detail, *errors, inexact=cause is not None or same is False)

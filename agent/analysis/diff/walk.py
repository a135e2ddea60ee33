"""Compares aligned tensors in order, and counts what was compared and what was left out."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from debug_agent.agent.analysis.diff.judge import PairComparer
from debug_agent.agent.analysis.diff.masks import Masks
from debug_agent.agent.analysis.diff.results import (
    ComparedTensor,
    Comparison,
    Difference,
    PaddingLeftOut,
)
from debug_agent.agent.analysis.diff.sides import Row

_ROW_COLUMNS = ("site", "step", "rank", "attempt", "tensor", "path", "phase", "call", "dtype")


def some(items: Iterable[object], most: int = 6) -> str:
    distinct = list(dict.fromkeys(map(str, items)))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


class Walk:
    def __init__(
        self, judge: PairComparer, result: Difference, context: int, progress: Callable[[str], None]
    ) -> None:
        self._judge = judge
        self._result = result
        self._context = context
        self._progress = progress
        self._counts: Counter[str] = Counter()
        self._unpaired: dict[str, Counter[str]] = {"a": Counter(), "b": Counter()}
        self._unjudged: Counter[str] = Counter()
        self._inexact: Comparison | None = None
        self._dtype_mismatches: dict[str, None] = {}
        self._padded = 0
        self._padding_differs: str | None = None

    def through(self, aligned: pa.Table, masks: Masks) -> bool:
        """Compares the next window of rows. True if it contains a difference."""
        for ours, theirs in ("ab", "ba"):
            lone = aligned[ours].filter(aligned[theirs].is_null())
            self._unpaired[ours].update(pc.struct_field(lone, "site").to_pylist())
        pairs = aligned.drop_null()
        if not len(pairs):
            return False
        screening = self._judge.screen(pairs)
        inexact = screening.other_checksum.copy()
        end = len(pairs)
        passed = screening.same_checksum | screening.close_statistics
        for index in map(int, np.flatnonzero(~passed)):
            if (comparison := self._compare(pairs, index, masks)) is None:
                self._unjudged[pairs["a"][index]["site"].as_py()] += 1
                continue
            self._counts[comparison.verdict.basis] += 1
            self._count_padding(pairs, index, comparison, masks)
            if comparison.verdict.cause is not None:
                self._result.first, end = comparison, index
                self._result.around = self._around(pairs, end, comparison, masks)
                break
            inexact[index] = comparison.verdict.inexact
        self._counts["checksums"] += int(screening.same_checksum[:end].sum())
        self._counts["statistics"] += int(screening.close_statistics[:end].sum())
        if self._inexact is None and inexact[:end].any():
            self._inexact = self._compare(pairs, int(inexact.argmax()), masks)
        self._note_dtypes(pairs.slice(0, end + 1))
        return self._result.first is not None

    def finish(self) -> None:
        self._result.compared = dict(+self._counts)
        notes = self._result.notes
        for side, sites in zip(
            (self._judge.a, self._judge.b), self._unpaired.values(), strict=True
        ):
            if sites:
                notes.append(
                    f"{sites.total()} records of {side} have no counterpart with their step, call "
                    f"and phase, at {some(sites)}"
                )
        if self._padded:
            self._result.padding = PaddingLeftOut(self._padded, self._padding_differs)
            where = self._padding_differs
            notes.append(
                f"masked padding positions were left out of {self._padded} tensors"
                + (f"; they first differ at {where}" if where else "")
                + "; --with-padding compares them too"
            )
        if self._unjudged:
            notes.append(
                f"{self._unjudged.total()} pairs were left out, as a side lacks some shards or "
                f"has no values, at {some(self._unjudged)}"
            )
        if self._dtype_mismatches:
            notes.append(
                f"dtypes differ, and the coarser sets the tolerance: {some(self._dtype_mismatches)}"
            )
        if (inexact := self._inexact) is not None:
            unsure = "; statistics cannot see values that changed places, so dump it to be sure"
            notes.append(
                f"the bits first differ, within tolerance, at {inexact.a}, step {inexact.a.step}"
                + ("" if inexact.verdict.basis == "dumps" else unsure)
            )

    def _compare(self, pairs: pa.Table, index: int, masks: Masks) -> Comparison | None:
        a, b = pairs["a"][index].as_py(), pairs["b"][index].as_py()
        self._progress(f"comparing step {a['step']}, {a['site']}")
        if (verdict := self._judge.judge(a, b, masks.padding(a, b))) is None:
            return None
        tolerance = self._judge.tolerances.between(a["dtype"], b["dtype"])
        return Comparison(
            _compared_tensor(a, self._sites[0]),
            _compared_tensor(b, self._sites[1]),
            verdict,
            *tolerance,
        )

    def _count_padding(
        self, pairs: pa.Table, index: int, comparison: Comparison, masks: Masks
    ) -> None:
        a, b = pairs["a"][index].as_py(), pairs["b"][index].as_py()
        if masks.padding(a, b) is None:
            return
        verdict = comparison.verdict
        if verdict.basis == "dumps":
            self._padded += 1
            if self._padding_differs is None and verdict.cause is None:
                whole = self._judge.judge(a, b)
                if whole is not None and whole.cause is not None:
                    self._padding_differs = f"{comparison.a}, step {comparison.a.step}"
        elif verdict.cause is not None:
            self._result.notes.append(
                f"the {verdict.basis} of {comparison.a} include padding positions, which may be "
                'all that differs; to leave them out, probe it with actions = ["dump"] in both runs'
            )

    def _around(
        self, pairs: pa.Table, index: int, first: Comparison, masks: Masks
    ) -> list[Comparison]:
        steps, ranks = (pc.struct_field(pairs["a"], name).to_numpy() for name in ("step", "rank"))
        peers = np.flatnonzero((steps == first.a.step) & (ranks == first.a.rank))
        at = int(np.searchsorted(peers, index))
        near = peers[max(0, at - self._context) : at + self._context + 1]
        judged = (first if other == index else self._compare(pairs, other, masks) for other in near)
        return [comparison for comparison in judged if comparison is not None]

    def _note_dtypes(self, pairs: pa.Table) -> None:
        columns = ["a.site", "a.dtype", "b.dtype"]
        flat = pairs.flatten().select(columns)
        flat = flat.filter(pc.not_equal(flat["a.dtype"], flat["b.dtype"]))
        for row in flat.group_by(columns, use_threads=False).aggregate([]).to_pylist():
            self._dtype_mismatches[f"{row['a.site']} ({row['a.dtype']} and {row['b.dtype']})"] = (
                None
            )

    @cached_property
    def _sites(self) -> tuple[dict[str, tuple[str, str]], ...]:
        return self._judge.a.sites(), self._judge.b.sites()


def _compared_tensor(row: Row, sites: dict[str, tuple[str, str]]) -> ComparedTensor:
    kind, source = sites.get(row["site"], (None, None))
    own = {name: row[name] for name in _ROW_COLUMNS}
    return ComparedTensor(**own, shape=row["shape"], type=kind, source=source)

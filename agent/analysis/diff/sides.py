"""Reads one side of a comparison: what it holds, and its tensors for a range of steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from debug_agent.agent.store import shards
from debug_agent.agent.store.reader import Store

FIGURES = ("numel", "nan", "inf", "min", "max", "mean", "std", "l2")

_KEY = ", ".join(shards.KEY)
_ALL = """
    SELECT COLUMNS(['attempt', 'rank', 'step', 'seq', 'site', 'tensor', 'path', 'shape', 'shard'])
    FROM (FROM stats UNION ALL BY NAME FROM dumps) WHERE {condition}
"""

# `stats` is narrowed under its own name, so that the shards of a few steps alone are merged.
_TENSORS = f"""
    WITH stats AS (FROM main.stats WHERE {{condition}}),
    measured AS (
        SELECT *, row_number() OVER (PARTITION BY {_KEY}, rank ORDER BY seq) AS nth
        FROM ({shards.MERGED_STATS})
    ), pieces AS (
        FROM dumps WHERE {{condition}}
        QUALIFY shard IS NULL OR 1 = row_number() OVER (
            PARTITION BY {_KEY}, shard."offset", shape ORDER BY shard.replica, rank)
    ), joined AS (
        SELECT {_KEY}, min(rank) AS rank, arg_min(seq, (rank, seq)) AS seq,
            any_value(dtype) AS dtype, any_value(coalesce(shard.global_shape, shape)) AS shape,
            list(struct_pack(file, shape, shard)) AS pieces,
            sum(coalesce(list_product(shape), 1))
                = coalesce(list_product(any_value(coalesce(shard.global_shape, shape))), 1) AS whole
        FROM pieces GROUP BY {_KEY}, CASE WHEN shard IS NULL THEN file END
    ), dumped AS (
        SELECT *, row_number() OVER (PARTITION BY {_KEY}, rank ORDER BY seq) AS nth FROM joined
    )
    SELECT {_KEY}, rank, nth, coalesce(m.seq, d.seq) AS seq, coalesce(m.dtype, d.dtype) AS dtype,
        coalesce(m.shape, d.shape) AS shape, {", ".join(FIGURES)},
        CASE WHEN complete THEN checksum END AS checksum,
        coalesce(complete AND nan IS NOT NULL, false) AS measured,
        CASE WHEN whole THEN pieces END AS pieces
    FROM measured m FULL JOIN dumped d USING ({_KEY}, rank, nth)
    QUALIFY attempt = max(attempt) OVER (PARTITION BY rank, step)
"""


class Slot(NamedTuple):
    """A tensor's place in a model, whatever the step or the call."""

    site: str
    tensor: str
    path: str


@dataclass(frozen=True)
class Side:
    """A run, or a part of it. Of a step that was run again after a restart, the last try counts."""

    store: Store
    run: str
    rank: int | None = None
    step: int | None = None
    attempt: int | None = None

    def __str__(self) -> str:
        return " ".join([self.run, *(f"{name} {n}" for name, n in self._fixed().items())])

    def slots(self) -> dict[Slot, list[int]]:
        """Each with its first shape, in the order of execution."""
        sql = f"""
            SELECT site, tensor, path,
                arg_min(coalesce(shard.global_shape, shape), (step, rank, seq)) AS shape
            FROM ({_ALL.format(condition=self._condition())})
            GROUP BY ALL ORDER BY min((step, rank, seq))
        """
        rows = self._query(sql).to_pylist()
        return {Slot(row["site"], row["tensor"], row["path"]): row["shape"] for row in rows}

    def extent(self) -> tuple[dict[int, int], set[int]]:
        """The number of records at each step, and the ranks."""
        sql = f"""
            SELECT step, rank, count(*) AS records FROM ({_ALL.format(condition=self._condition())})
            GROUP BY GROUPING SETS ((step), (rank))
        """
        rows = self._query(sql).to_pylist()
        steps = {row["step"]: row["records"] for row in rows if row["rank"] is None}
        return steps, {row["rank"] for row in rows if row["step"] is None}

    def sites(self) -> dict[str, tuple[str, str]]:
        """The type and the source line of each."""
        sql = "SELECT site, arg_max(type, time) t, arg_max(source, time) s FROM sites GROUP BY site"
        return {row["site"]: (row["t"], row["s"]) for row in self._query(sql).to_pylist()}

    def tensors(self, first: int, last: int) -> pa.Table:
        """A row for each tensor of these steps, with its statistics and its dump's files."""
        condition = f"{self._condition()} AND step BETWEEN {first:d} AND {last:d}"
        return self._query(_TENSORS.format(condition=condition))

    def load(self, row: Mapping[str, Any]) -> NDArray[Any]:
        """The dump of a row of `tensors`."""
        pieces: Sequence[Mapping[str, Any]] = [{**row, **piece} for piece in row["pieces"]]
        if pieces[0]["shard"] is None:
            return self.store.load(pieces[0])
        return shards.assemble(pieces, lambda piece: self.store.load(piece, whole=False))

    def _fixed(self) -> dict[str, int]:
        given = {"attempt": self.attempt, "rank": self.rank, "step": self.step}
        return {name: number for name, number in given.items() if number is not None}

    def _condition(self) -> str:
        return " AND ".join(f"{name} = {n:d}" for name, n in self._fixed().items()) or "true"

    def _query(self, sql: str) -> pa.Table:
        return self.store.query(sql, run=self.run)

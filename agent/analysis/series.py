"""Statistics as curves: one value for each tensor and step, for sparklines and for TensorBoard."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from debug_agent.protos.summary import STATISTICS

if TYPE_CHECKING:
    from debug_agent.agent.store.reader import Store

KEY = ("rank", "site", "tensor", "path", "phase")
"""The columns that tell one curve from another."""

COMBINED_BY = {name: spec.of_calls for name, spec in STATISTICS.items()} | {"absmax": "max"}
"""The SQL aggregate that combines a site's calls within one step. Extremes are preserved."""

WINDOW_ROWS = 100_000
"""About how many rows a trend reads at once. DuckDB needs a kilobyte for each."""

Row = dict[str, Any]

_KEY = ", ".join(KEY)
_COMBINED = ", ".join(f"{how}({stat})::DOUBLE AS {stat}" for stat, how in COMBINED_BY.items())


def by_step(condition: str) -> str:
    """SQL for a row per curve and step, with a `$sites` parameter. A step that was repeated after a
    restart comes from its last attempt."""
    return f"""
        SELECT {_KEY}, step, min(time) AS time, min(seq) AS seq, {_COMBINED}
        FROM (SELECT *, greatest(abs(min), abs(max)) AS absmax FROM merged_stats)
        WHERE site IN (SELECT unnest($sites::VARCHAR[])) AND {condition}
        GROUP BY {_KEY}, step, attempt
        QUALIFY attempt = max(attempt) OVER (PARTITION BY rank, step)
    """


def trends(
    store: "Store", run: str, sites: Sequence[str], condition: str, stat: str, width: int
) -> list[Row]:
    """A row for each curve, in execution order, with its steps pooled into at most `width` buckets.

    All rows share the buckets. `values` holds None where a curve has no step in a bucket, and NaN
    where a tensor in the bucket is not finite, unless `stat` is the count of NaN or inf.
    """
    starts, windows = _divide_steps(store, run, sites, condition, width)
    pieces: defaultdict[tuple[object, ...], list[Row]] = defaultdict(list)
    for first, last in windows:
        sql = _pieces(f"{condition} AND step BETWEEN {first} AND {last}", stat)
        parameters = {"sites": list(sites), "starts": starts}
        for piece in store.query(sql, parameters, run=run).to_pylist():
            pieces[tuple(piece[column] for column in KEY)].append(piece)
    curves = sorted(pieces.values(), key=lambda own: (own[0]["rank"] or 0, own[0]["began"]))
    return [_trend(own, stat, len(starts)) for own in curves]


def _divide_steps(
    store: "Store", run: str, sites: Sequence[str], condition: str, width: int
) -> tuple[list[int], list[tuple[int, int]]]:
    """The first step of each bucket, and ranges of steps that are small enough to read at once."""
    import numpy as np

    sql = f"""
        SELECT step, count(*) AS rows FROM stats
        WHERE site IN (SELECT unnest($sites::VARCHAR[])) AND {condition} AND step IS NOT NULL
        GROUP BY step ORDER BY step
    """
    table = store.query(sql, {"sites": list(sites)}, run=run)
    if not len(table):
        return [], []
    steps, window = table["step"].to_numpy(), np.cumsum(table["rows"].to_numpy()) // WINDOW_ROWS
    buckets = np.array_split(steps, min(width, len(steps)))
    windows = np.split(steps, np.flatnonzero(np.diff(window)) + 1)
    return [int(bucket[0]) for bucket in buckets], [(int(w[0]), int(w[-1])) for w in windows]


def _pieces(condition: str, stat: str) -> str:
    """SQL for a row per curve and bucket, ordered by the bucket's index (the column `place`)."""
    mean = f"avg({stat})" if COMBINED_BY[stat] == "avg" else "NULL"
    return f"""
        WITH places AS (
            SELECT unnest($starts::BIGINT[]) AS start, unnest(range(len($starts))) AS place
        )
        SELECT {_KEY}, place, min([step, coalesce(seq, 0)]) AS began, max(step) AS last_step,
            min({stat}) AS lowest, max({stat}) AS highest, arg_max_null({stat}, step) AS last,
            {mean} AS mean, count({stat}) AS steps, bool_or(nan + inf > 0) AS nonfinite
        FROM ({by_step(condition)}) ASOF JOIN places ON step >= start
        GROUP BY {_KEY}, place ORDER BY place
    """


def _trend(pieces: list[Row], stat: str, width: int) -> Row:
    """Builds one curve. A bucket has several pieces if its steps were read in several windows."""
    values: list[float | None] = [None] * width
    for bucket, group in groupby(pieces, itemgetter("place")):
        values[bucket] = _fold(list(group), stat)
    known = [piece for piece in pieces if piece["steps"]]
    return {column: pieces[0][column] for column in KEY} | {
        "first_step": pieces[0]["began"][0],
        "last_step": pieces[-1]["last_step"],
        "lowest": min((piece["lowest"] for piece in known), default=None),
        "highest": max((piece["highest"] for piece in known), default=None),
        "last": pieces[-1]["last"],
        "values": values,
    }


def _fold(pieces: list[Row], stat: str) -> float | None:
    if stat not in ("nan", "inf") and any(piece["nonfinite"] for piece in pieces):
        return math.nan
    if not (known := [piece for piece in pieces if piece["steps"]]):
        return None
    if COMBINED_BY[stat] == "avg":
        steps = sum(piece["steps"] for piece in known)
        return float(sum(piece["mean"] * (piece["steps"] / steps) for piece in known))
    if COMBINED_BY[stat] == "min":
        return float(min(piece["lowest"] for piece in known))
    return float(max(piece["highest"] for piece in known))

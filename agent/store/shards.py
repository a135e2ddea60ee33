"""Puts the shards of one array together again, counting replicas once."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from debug_agent.agent.errors import StoreError
from debug_agent.protos.dtypes import numpy_dtype
from debug_agent.protos.summary import STATISTICS

KEY = ("run", "attempt", "step", "site", "tensor", "path", "phase", "call")
"""The columns that the shards of one array share."""

_KEY = ", ".join(KEY)
_MERGED = ", ".join(f"{spec.of_shards} AS {name}" for name, spec in STATISTICS.items())
_ONE_REPLICA = f"""
    shard IS NOT NULL QUALIFY row_number() OVER (
        PARTITION BY {_KEY}, shard."offset", shape ORDER BY shard.replica, rank) = 1
"""
_UNSHARDED = "SELECT * EXCLUDE (shard), 1::BIGINT AS shards, true AS complete"
_WHOLE = f"""
    {_KEY}, min(rank) AS rank, arg_min(host, rank) AS host, arg_min(seq, (rank, seq)) AS seq,
    min(time) AS time, arg_min(config, rank) AS config, any_value(dtype) AS dtype,
    any_value(mode) AS mode, any_value(shard.global_shape) AS shape,
    sum(numel)::BIGINT AS numel, count(*) AS shards,
    sum(numel) = coalesce(list_product(any_value(shard.global_shape)), 1) AS complete
"""

# Sums are taken over values divided by the largest, so that squares of huge ones stay finite.
MERGED_STATS = f"""
    WITH pieces AS (
        SELECT *, numel - nan - inf AS finite FROM stats WHERE {_ONE_REPLICA}
    ), weighed AS (
        SELECT *, finite / nullif(sum(finite) OVER whole, 0) AS weight,
            greatest(max(greatest(abs(min), abs(max))) OVER whole, 1e-300) AS scale
        FROM pieces WINDOW whole AS (PARTITION BY {_KEY})
    ), centred AS (
        SELECT *, sum(weight * (mean / scale)) OVER (PARTITION BY {_KEY}) AS centre FROM weighed
    )
    {_UNSHARDED} FROM stats WHERE shard IS NULL
    UNION ALL BY NAME
    SELECT {_WHOLE}, {_MERGED},
        CASE WHEN bool_and(shape = shard.global_shape) THEN any_value(checksum) END AS checksum
    FROM centred GROUP BY {_KEY}
"""


def summed_bins(table: str, key: str) -> str:
    """SQL for one histogram for each `key` of `table`: the sum of its rows' `bins` and `counts`."""
    return f"""
        SELECT {key}, list(bin ORDER BY bin) AS bins, list(n ORDER BY bin) AS counts FROM (
            SELECT {key}, bin, sum(n)::BIGINT AS n
            FROM (SELECT {key}, unnest(bins) AS bin, unnest(counts) AS n FROM {table}) GROUP BY ALL
        ) GROUP BY {key}
    """


_SAME_ARRAY = " AND ".join(f"wholes.{name} IS NOT DISTINCT FROM lists.{name}" for name in KEY)
MERGED_HISTOGRAMS = f"""
    WITH pieces AS NOT MATERIALIZED (
        SELECT * FROM histograms WHERE {_ONE_REPLICA}
    ), wholes AS (
        SELECT {_WHOLE}, sum(nan)::BIGINT AS nan, sum(inf)::BIGINT AS inf,
            min(min) AS min, max(max) AS max
        FROM pieces GROUP BY {_KEY}
    ), lists AS ({summed_bins("pieces", _KEY)})
    {_UNSHARDED} FROM histograms WHERE shard IS NULL
    UNION ALL BY NAME
    SELECT wholes.*, coalesce(bins, []) AS bins, coalesce(counts, []) AS counts
    FROM wholes LEFT JOIN lists ON {_SAME_ARRAY}
"""

MERGED_VIEWS = {"stats": MERGED_STATS, "histograms": MERGED_HISTOGRAMS}
"""The SQL of each view `merged_TABLE`."""

Row = Mapping[str, Any]


def assemble(
    rows: Sequence[Row], load: Callable[[Row], NDArray[Any]], *, partial: bool = False
) -> NDArray[Any]:
    """The whole array, from the rows of `dumps` that share a `KEY`.

    With `partial`, it is a masked array, in which the values of missing shards are masked.
    """
    shape = rows[0]["shard"]["global_shape"]
    ordered = sorted(rows, key=lambda row: row["shard"]["replica"], reverse=True)
    pieces = {(*row["shard"]["offset"], *row["shape"]): row for row in ordered}.values()
    held = sum(math.prod(row["shape"]) for row in pieces)
    if held != math.prod(shape) and not partial:
        raise StoreError(
            f"the stored shards of {rows[0]['site']} hold {held} of its {math.prod(shape)} values; "
            "probe every rank, or pass partial=True for a masked array, or whole=False for one "
            "shard. If a rule took this dump, look for a whole one at a later step."
        )
    whole = np.zeros(shape, numpy_dtype(rows[0]["dtype"]))
    missing = np.ones(shape, bool) if partial else None
    for row in pieces:
        places = zip(row["shard"]["offset"], row["shape"], strict=True)
        box = tuple(slice(start, start + size) for start, size in places)
        whole[box] = load(row)
        if missing is not None:
            missing[box] = False
    return whole if missing is None else masked(whole, missing)


def masked(array: NDArray[Any], missing: NDArray[np.bool_] | bool) -> NDArray[Any]:
    # NumPy's default fill value does not suit bfloat16 and the float8 types.
    zero: Any = np.zeros((), array.dtype)
    result: NDArray[Any] = np.ma.MaskedArray(array, missing, fill_value=zero)
    return result

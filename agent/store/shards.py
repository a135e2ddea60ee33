"""Puts the shards of one array together again, counting replicas once."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from debug_agent.agent.errors import StoreError
from debug_agent.protos.dtypes import numpy_dtype

KEY = ("run", "attempt", "step", "site", "tensor", "path", "phase", "call")
"""The columns that the shards of one array share."""

_KEY = ", ".join(KEY)

# Sums are taken over values divided by the largest, so that squares of huge ones stay finite.
MERGED_STATS = f"""
    WITH pieces AS (
        SELECT *, numel - nan - inf AS finite FROM stats WHERE shard IS NOT NULL
        QUALIFY row_number() OVER (
            PARTITION BY {_KEY}, shard."offset", shape ORDER BY shard.replica, rank) = 1
    ), weighed AS (
        SELECT *, finite / nullif(sum(finite) OVER whole, 0) AS weight,
            greatest(max(greatest(abs(min), abs(max))) OVER whole, 1e-300) AS scale
        FROM pieces WINDOW whole AS (PARTITION BY {_KEY})
    ), centred AS (
        SELECT *, sum(weight * (mean / scale)) OVER (PARTITION BY {_KEY}) AS centre FROM weighed
    )
    SELECT * EXCLUDE (shard), 1::BIGINT AS shards, true AS complete FROM stats WHERE shard IS NULL
    UNION ALL BY NAME
    SELECT {_KEY}, min(rank) AS rank, arg_min(host, rank) AS host, arg_min(seq, (rank, seq)) AS seq,
        min(time) AS time, arg_min(config, rank) AS config, any_value(dtype) AS dtype,
        any_value(shard.global_shape) AS shape,
        sum(numel)::BIGINT AS numel, sum(nan)::BIGINT AS nan, sum(inf)::BIGINT AS inf,
        sum(zeros)::BIGINT AS zeros, min(min) AS min, max(max) AS max,
        any_value(centre * scale) AS mean,
        any_value(scale)
            * sqrt(sum(weight * ((std / scale) ^ 2 + (mean / scale - centre) ^ 2))) AS std,
        any_value(scale) * sqrt(sum((l2 / scale) ^ 2)) AS l2,
        CASE WHEN bool_and(shape = shard.global_shape) THEN any_value(checksum) END AS checksum,
        count(*) AS shards,
        sum(numel) = coalesce(list_product(any_value(shard.global_shape)), 1) AS complete
    FROM centred GROUP BY {_KEY}
"""

Row = Mapping[str, Any]


def assemble(rows: Sequence[Row], load: Callable[[Row], NDArray[Any]]) -> NDArray[Any]:
    """The whole array, from the rows of `dumps` that share a `KEY`."""
    shape = rows[0]["shard"]["global_shape"]
    ordered = sorted(rows, key=lambda row: row["shard"]["replica"], reverse=True)
    pieces = {(*row["shard"]["offset"], *row["shape"]): row for row in ordered}.values()
    if (held := sum(math.prod(row["shape"]) for row in pieces)) != math.prod(shape):
        raise StoreError(
            f"the stored shards of {rows[0]['site']} hold {held} of its {math.prod(shape)} values; "
            "probe every rank, or pass whole=False for one shard"
        )
    whole = np.empty(shape, numpy_dtype(rows[0]["dtype"]))
    for row in pieces:
        places = zip(row["shard"]["offset"], row["shape"], strict=True)
        whole[tuple(slice(start, start + size) for start, size in places)] = load(row)
    return whole

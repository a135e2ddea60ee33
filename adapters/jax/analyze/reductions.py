"""Makes `unit_peaks` of an output, and `attention_logits` of a softmax's input.

Each device reduces its own shard, so no collective is added. Where devices split an axis that is
reduced, the whole result keeps that axis, with an entry for each part.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from debug_agent.adapters.sdk import Layout, Shard, attention

PEAKS, LOGITS = "unit_peaks", attention.KIND
KINDS = frozenset({PEAKS, LOGITS})

_PARTS = 1 << 16
"""A reading has no word for the whole result's shape, which only the partitioner knows. So along
a reduced axis its offset is `part * _PARTS + parts`."""


def masked_below(dtype: Any) -> float:
    """Logits at or below this count as masked. `Logits.for_tap` puts all masked logits there."""
    return float(jnp.finfo(dtype).min) / 2  # type: ignore[no-untyped-call]


def reduce(kind: str, places: list[list[int]], device: Any, x: Any) -> Any:
    """Keeps the rank and the dtype. The units, or the keys, are the last axis."""
    shapes = np.array([place[1 + x.ndim :] for place in places], np.int32)
    for axis in np.flatnonzero((shapes != x.shape).any(0)).tolist():  # XLA pads an uneven shard
        size = jnp.asarray(shapes[:, axis])[device % len(places)]
        is_real = lax.broadcasted_iota(jnp.int32, x.shape, axis) < size
        x = jnp.where(is_real, x, 0 if kind == PEAKS else -math.inf)
    # NaN is checked separately, since XLA's min and max need not pass it on.
    if kind == PEAKS:
        over: dict[str, Any] = {"axis": tuple(range(x.ndim - 1)), "keepdims": True}
        return jnp.where(jnp.isnan(x).any(**over), math.nan, jnp.abs(x).max(**over))
    hidden = x <= masked_below(x.dtype)
    ends = [jnp.where(hidden, math.inf, x).min(-1), jnp.where(hidden, -math.inf, x).max(-1)]
    extremes = jnp.where(jnp.isnan(x).any(-1, keepdims=True), math.nan, jnp.stack(ends, -1))
    return attention.fill_blind_queries(jnp, extremes)


def reduced_places(kind: str, places: list[list[int]]) -> list[list[int]]:
    rank, reduced = len(places[0]) // 2, [list(place) for place in places]
    for axis, width in _widths(kind, rank).items():
        start, size = 1 + axis, 1 + rank + axis
        starts = sorted({place[start] for place in places if place[size]})
        for place in reduced:
            part = starts.index(place[start]) if place[size] else len(starts)
            place[start], place[size] = part * _PARTS + len(starts), width * bool(place[size])
    return reduced


def unpack(kind: str, whole: Sequence[int], offset: list[int]) -> tuple[tuple[int, ...], list[int]]:
    """The result's whole shape and a reading's offset in it, from those of `reduced_places`."""
    sizes, offset = list(whole), list(offset)
    for axis, width in _widths(kind, len(whole)).items():
        part, parts = divmod(offset[axis], _PARTS)
        sizes[axis], offset[axis] = parts * width, part * width
    return tuple(sizes), offset


def flattened(kind: str, layout: Layout) -> Layout:
    """Peaks are a vector; or a row for each part, if devices have split the batch."""
    dtype, shape, shard = layout
    if kind != PEAKS:
        return layout
    if shard is None:
        return dtype, shape[-1:], None
    (*parts, units), (*part, unit) = shard.global_shape, shard.offset
    rows = math.prod(shape[:-1])
    if math.prod(parts) == 1:
        return dtype, (rows * shape[-1],), Shard(shard.device, (unit,), (units,), shard.replica)
    row = int(np.ravel_multi_index(part, parts)) if rows else math.prod(parts)
    place = Shard(shard.device, (row, unit), (math.prod(parts), units), shard.replica)
    return dtype, (rows, shape[-1]), place


def _widths(kind: str, rank: int) -> dict[int, int]:
    """For each reduced axis, how many values a device leaves of it."""
    return dict.fromkeys(range(rank - 1), 1) if kind == PEAKS else {rank - 1: 2}

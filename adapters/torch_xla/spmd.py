"""Sharded tensors: which tiles this process holds, and reading them with no gather."""

import math
import re
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from debug_agent.adapters.sdk import Shard
from debug_agent.adapters.torch_xla import compat

Box = tuple[slice, ...]
"""Bounds along a tensor's first dimensions."""

# Either `{devices=[2,2]0,2,1,3}` or `{devices=[2,2]<=[2,2]T(1,0)}`; replicas add a dimension.
_TILED = re.compile(r"\{devices=\[([\d,]+)\](?:([\d,]+)|<=\[([\d,]+)\](?:T\(([\d,]+)\))?)")


class Tile(NamedTuple):
    position: tuple[int, ...]
    box: Box
    shard: Shard


def tiling(
    sharding: str, shape: tuple[int, ...], local_devices: list[str]
) -> tuple[tuple[int, ...], list[Tile]] | None:
    """The number of tiles along each dimension, and each distinct local one.

    None unless the sharding splits the shape evenly, or if it is manual.
    """
    found = _TILED.match(sharding)
    if found is None or "manual" in sharding:
        return None
    grid, listed, counted, order = (
        [int(n) for n in g.split(",")] if g else [] for g in found.groups()
    )
    counts = tuple(grid[: len(shape)])
    if len(counts) < len(shape) or math.prod(counts) == 1:
        return None
    if any(size % count for size, count in zip(shape, counts, strict=True)):
        return None
    ordinals = np.array(listed) if listed else np.arange(math.prod(grid)).reshape(counted)
    holders = (ordinals.transpose(order) if order else ordinals).reshape(*counts, -1)
    sizes = [size // count for size, count in zip(shape, counts, strict=True)]
    tiles: dict[tuple[int, ...], Tile] = {}
    for device in local_devices:
        for *position, replica in np.argwhere(holders == int(device.rpartition(":")[2])).tolist():
            offset = tuple(i * size for i, size in zip(position, sizes, strict=True))
            box = tuple(slice(at, at + size) for at, size in zip(offset, sizes, strict=True))
            tile = Tile(tuple(position), box, Shard(device, offset, shape, replica))
            tiles.setdefault(tile.position, tile)
    return counts, list(tiles.values())


def is_sharded(tensor: Tensor) -> bool:
    """True if the tensor is sharded, so that torch_xla would run a gather graph to read it."""
    return compat.sharding_text(tensor) not in ("", "{replicated}")


class LocalShards:
    """The parts of a computed tensor that this process's devices hold, copied to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._dtype = tuple(tensor.shape), tensor.dtype
        self._parts = {
            self._bounds(() if position is ... else tuple(position)): part
            for position, part in compat.local_shards(tensor)
        }

    def read(self, box: Box) -> Tensor | None:
        """None if part of `box` is on another host."""
        wanted = self._bounds(box)
        result = torch.empty([end - start for start, end in wanted], dtype=self._dtype)
        missing = result.numel()
        for held, part in self._parts.items():
            common = [(max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(wanted, held, strict=True)]
            if all(start < end for start, end in common):
                result[_within(common, wanted)] = part[_within(common, held)]
                missing -= math.prod(end - start for start, end in common)
        return None if missing else result

    def _bounds(self, box: Box) -> tuple[tuple[int, int], ...]:
        padded = (*box, *[slice(None)] * (len(self._shape) - len(box)))
        return tuple(s.indices(size)[:2] for s, size in zip(padded, self._shape, strict=True))


def _within(inner: list[tuple[int, int]], outer: tuple[tuple[int, int], ...]) -> Box:
    return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(inner, outer, strict=True))

"""Where each device's piece of an array lies in the whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from debug_agent.adapters.jax import compat

Axes = tuple[str, ...]


def tile(sharding: Any, shape: tuple[int, ...], devices: int) -> list[list[int]]:
    """For each partition of an `HloSharding`: its replica, then its offset, then its shape.

    XLA pads a dimension that does not divide evenly; the shapes here leave the padding out.
    """
    rank = len(shape)
    if sharding.is_manual() or not sharding.is_tiled():
        return [[0 if sharding.is_manual() else i, *[0] * rank, *shape] for i in range(devices)]
    counts = sharding.tile_assignment_dimensions()
    copies = [compat.is_replicated_subgroup(kind) for kind in sharding.subgroup_types()] or [True]
    order = np.argsort(sharding.tile_assignment_devices())
    places = []
    for index in np.transpose(np.unravel_index(order, counts)).tolist():
        sizes = [-(-size // count) for size, count in zip(shape, counts, strict=False)]
        starts = [min(i * s, size) for i, s, size in zip(index, sizes, shape, strict=False)]
        ends = [min(a + s, size) - a for a, s, size in zip(starts, sizes, shape, strict=True)]
        replica = sum(i for i, copy in zip(index[rank:], copies, strict=False) if copy)
        places.append([replica, *starts, *ends])
    return places


class ShardMap(NamedTuple):
    """A `shard_map`, with the inputs and outputs whose layouts the user chose."""

    eqn: JaxprEqn
    known: list[tuple[Any, dict[int, Axes]]]

    @classmethod
    def of(cls, eqn: JaxprEqn, chosen: Sequence[bool]) -> "ShardMap":
        body = eqn.params["jaxpr"]
        specs = map(_divided, [*eqn.params["in_specs"], *eqn.params["out_specs"]])
        pairs = zip([*body.invars, *body.outvars], specs, strict=True)
        return cls(eqn, list(compress(pairs, chosen)))


@dataclass(frozen=True)
class ManualSharding:
    """How the blocks that the devices hold inside `shard_map` make up one array."""

    mesh: tuple[tuple[str, int], ...]
    split: tuple[Axes, ...]
    """For each dimension, the mesh axes that divide it. A scalar that varies gets one dimension."""
    replicated: Axes

    @classmethod
    def infer(cls, var: Any, maps: tuple[ShardMap, ...]) -> "ManualSharding":
        split: list[Axes] = [()] * max(var.aval.ndim, 1)
        manual: list[str] = []
        for eqn, known in maps:
            manual += sorted(eqn.params["newly_manual_axes"])
            for dimension, axes in _split(var, eqn, known).items():
                split[dimension] += axes
        used = {axis for axes in split for axis in axes}
        return cls(
            tuple(maps[-1].eqn.params["mesh"].shape.items()),
            tuple(split if used else split[: var.aval.ndim]),
            tuple(axis for axis in manual if axis not in used),
        )

    def count(self, axes: Axes) -> int:
        return math.prod(size for axis, size in self.mesh if axis in axes)

    def index(self, axes: Axes, device: int) -> int:
        sizes = dict(self.mesh)
        at = dict(zip(sizes, np.unravel_index(device, list(sizes.values())), strict=True))
        index = 0
        for axis in axes:
            index = index * sizes[axis] + int(at[axis])
        return index


def _split(var: Any, eqn: JaxprEqn, known: list[tuple[Any, dict[int, Axes]]]) -> dict[int, Axes]:
    """JAX knows over which axes a value varies, but not along which of its dimensions.

    So we assume the layout of the most similar input or output of the `shard_map`. If none fits,
    the blocks are stacked along the first dimension.
    """
    manual, shape = eqn.params["newly_manual_axes"], var.aval.shape
    if eqn.params["check_vma"]:
        varying = compat.varying_axes(var.aval) & manual
    else:
        own = [split for other, split in known if other is var] or [split for _, split in known]
        varying = frozenset().union(*map(_axes, own)) if own else manual
    known = sorted(known, key=lambda pair: (pair[0] is not var, pair[0].aval.shape != shape))
    for other, split in known:
        fits = all(shape[d : d + 1] == other.aval.shape[d : d + 1] for d in split)
        if fits and _axes(split) == varying:
            return split
    return {0: tuple(axis for axis in eqn.params["mesh"].axis_names if axis in varying)}


def _divided(spec: Any) -> dict[int, Axes]:
    parts = enumerate(getattr(spec, "partitions", spec))
    return {d: axes if isinstance(axes, tuple) else (axes,) for d, axes in parts if axes}


def _axes(split: dict[int, Axes]) -> frozenset[str]:
    return frozenset(axis for axes in split.values() for axis in axes)

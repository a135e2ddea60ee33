"""DTensors, which FSDP2 and tensor parallelism use: each rank measures the part that it holds."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from debug_agent.adapters.sdk import Shard
from debug_agent.adapters.torch import compat


class Parts(list[tuple[Tensor, Shard | None]]):
    """What a rank holds of one array, as slices that get a row each. It can stand for a tensor."""


def is_dtensor(tensor: object) -> bool:
    """Whether it is a DTensor, but not torch_xla's subclass, which that adapter splits."""
    module = sys.modules.get("torch.distributed.tensor")
    is_one = module is not None and isinstance(tensor, getattr(module, "DTensor", ()))
    return is_one and not hasattr(tensor, "global_tensor")


def local_part(tensor: Tensor) -> tuple[Tensor, Shard | None] | None:
    """A DTensor's local tensor and its place in the whole, or None. Runs no collective.

    The `Shard` is None if the local tensor is not a slice of the whole, as with `Partial`.
    """
    if not is_dtensor(tensor):
        return None
    spread: Any = tensor
    with compat.grad_mode(False):
        local: Tensor = spread.to_local()
    return local, place_of(local, spread.device_mesh, spread.placements, tuple(spread.shape))


def place_of(
    local: Tensor, mesh: Any, placements: Sequence[Any], whole: tuple[int, ...]
) -> Shard | None:
    if (coordinates := mesh.get_coordinate()) is None:  # this rank is not in the mesh
        return None
    offset, shape, replica = [0] * len(whole), list(whole), 0
    along = list(zip(placements, mesh.shape, coordinates, strict=True))
    plain = sys.modules["torch.distributed.tensor"].Shard
    cuts: dict[int, int] = {}
    # FSDP2 cuts what tensor parallelism has cut already, and calls that a strided shard.
    for placement, count, index in sorted(along, key=lambda x: getattr(x[0], "split_factor", 0)):
        if placement.is_replicate():
            replica = replica * count + index
            continue
        dim = getattr(placement, "dim", 0)
        if type(placement) is not plain and getattr(placement, "split_factor", 0) != cuts.get(
            dim, 1
        ):
            return None
        chunk = -(-shape[dim] // count)  # as torch.chunk splits
        start = min(index * chunk, shape[dim])
        offset[dim] += start
        shape[dim] = min(chunk, shape[dim] - start)
        cuts[dim] = cuts.get(dim, 1) * count
    fits = tuple(shape) == local.shape
    return Shard(str(local.device), tuple(offset), whole, replica) if fits else None


def has_replicas(tensor: Tensor, stages: int = 1) -> bool:
    """Whether it is a DTensor over all ranks of its stage, of which several hold the same part."""
    if not is_dtensor(tensor):
        return False
    spread: Any = tensor
    along = zip(spread.placements, spread.device_mesh.shape, strict=True)
    is_whole = spread.device_mesh.size() * stages == torch.distributed.get_world_size()
    return is_whole and any(placement.is_replicate() and count > 1 for placement, count in along)

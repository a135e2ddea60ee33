"""DTensors, which FSDP2 and tensor parallelism use: each rank measures the part that it holds."""

import sys
from typing import Any

import torch
from torch import Tensor

from debug_agent.adapters.core.rows import Shard


def local_part(tensor: Tensor) -> tuple[Tensor, Shard | None] | None:
    """None for any other tensor. It runs no collective.

    There is no `Shard` where the part is no box of the whole, as with a pending sum.
    """
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(tensor, module.DTensor):
        return None
    if hasattr(tensor, "global_tensor"):  # torch_xla's subclass, which its queue splits
        return None
    spread: Any = tensor
    with torch.no_grad():
        local: Tensor = spread.to_local()
    coordinates = spread.device_mesh.get_coordinate()
    if coordinates is None:  # this rank is not in the mesh
        return local, None
    offset, shape, replica = [0] * spread.ndim, list(spread.shape), 0
    along = zip(spread.placements, spread.device_mesh.shape, coordinates, strict=True)
    for placement, count, index in along:
        if placement.is_replicate():
            replica = replica * count + index
        elif type(placement) is module.Shard:
            chunk = -(-shape[placement.dim] // count)  # as torch.chunk splits
            start = min(index * chunk, shape[placement.dim])
            offset[placement.dim] += start
            shape[placement.dim] = min(chunk, shape[placement.dim] - start)
        else:
            return local, None
    if tuple(shape) != local.shape:
        return local, None
    return local, Shard(str(local.device), tuple(offset), tuple(spread.shape), replica)

"""DTensors in compiled graphs. A tap gets the local tensor, and its mark remembers the rest."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measure import shards


class Sharding(NamedTuple):
    """What it takes to rebuild a DTensor from its local tensor."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, example: Any) -> "Sharding | None":
        """None if the sizes are dynamic, since a local tensor does not tell the global shape."""
        if not all(type(size) is int for size in (*example.shape, *example.stride())):
            return None
        return cls(example.device_mesh, example.placements, example.shape, example.stride())

    def rebuild(self, local: Tensor) -> Tensor:
        """Rebuilds the DTensor. Runs no collective."""
        if compat.is_wrapper_subclass(local):  # a backend that has kept it whole
            return local
        make = sys.modules["torch.distributed.tensor"].DTensor.from_local
        with compat.grad_mode(False):
            whole: Tensor = make(
                local, self.mesh, self.placements, shape=self.shape, stride=self.stride
            )
        return whole


def for_tap(tensor: Tensor) -> Tensor:
    """The tensor, detached; of a DTensor, the local tensor, which our custom ops can take."""
    if not shards.is_dtensor(tensor):
        return tensor.detach()
    whole: Any = tensor.detach()
    with torch.no_grad():
        local: Tensor = whole.to_local()
    return local


def placements_of(tensor: Tensor) -> object:
    return getattr(tensor, "placements", None)

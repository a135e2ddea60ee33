"""Holds the tensors that a rule may want to dump, with their site's inputs and weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from debug_agent.adapters.core.probes import Order
from debug_agent.adapters.core.recorder import Shot, Stamp
from debug_agent.adapters.core.rows import Shard, Subject
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.torch import compat, tensors
from debug_agent.adapters.torch.device import DeviceQueue
from debug_agent.adapters.torch.shards import local_part

Named = Sequence[tuple[str, Tensor]]


class Suspects:
    def __init__(self, runtime: Runtime, queue_for: Callable[[torch.device], DeviceQueue]) -> None:
        self._queue_for = queue_for
        self.weights_of: Callable[[Site], Named] = lambda site: ()
        self._runtime = runtime
        self._inputs: dict[tuple[Site, int], list[tuple[Stamp, str, Tensor, int]]] = {}
        self._referenced = 0

    def remember_inputs(self, site: Site, call: int, inputs: Named) -> None:
        """By reference. Those of a call that has returned stay only within `hold_bytes`."""
        stamp = self._runtime.recorder.stamp()
        self._inputs[site, call] = [
            (stamp, path, tensor.detach(), compat.version_of(tensor))
            for path, tensor in inputs
            if tensors.can_copy(tensor)
        ]

    def call_returned(self, order: Order, site: Site, call: int, may_go_backward: bool) -> None:
        size = sum(tensor.nbytes for _, _, tensor, _ in self._inputs.get((site, call), ()))
        if may_go_backward and self._referenced + size <= order.hold_bytes:
            self._referenced += size
        else:
            self._inputs.pop((site, call), None)

    def hold(self, shot: Shot, tensor: Tensor) -> None:
        order, site = shot.order, shot.site
        self._hold(order, shot.stamp, shot.subject, shot.call, tensor)
        for stamp, path, given, version in self._inputs.get((site, shot.call), ()):
            if compat.version_of(given) == version:
                self._hold(order, stamp, _subject(site, "input", path, given), shot.call, given)
        if shot.subject.tensor != "weight":
            for path, weight in self.weights_of(site):
                local, shard = local_part(weight) or (weight, None)
                if tensors.can_copy(local):
                    self._hold(
                        order, shot.stamp, _subject(site, "weight", path, local, shard), 0, local
                    )

    def end_step(self) -> None:
        self._inputs.clear()
        self._referenced = 0

    def _hold(
        self, order: Order, stamp: Stamp, subject: Subject, call: int, tensor: Tensor
    ) -> None:
        def copy() -> Callable[[], NDArray[Any]]:
            with compat.unobserved():
                return self._queue_for(tensor.device).hold(tensor)

        self._runtime.judge.hold(order, (stamp, subject, call), tensor.nbytes, copy)


def _subject(
    site: Site, kind: str, path: str, tensor: Tensor, shard: Shard | None = None
) -> Subject:
    dtype = tensors.DTYPE_NAMES[tensor.dtype]
    return Subject(site.name, kind, path, "forward", dtype, tuple(tensor.shape), shard)

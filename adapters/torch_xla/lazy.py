"""Results on lazy tensors. They become further outputs of a graph that the program runs anyway."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_xla import runtime as xla_runtime

from debug_agent.adapters.core.rows import Shard
from debug_agent.adapters.core.worker import Worker
from debug_agent.adapters.torch.compat import in_backward, unobserved
from debug_agent.adapters.torch.device import MAX_WAITING, DeviceQueue, Transfer
from debug_agent.adapters.torch_xla import compat, reductions, spmd
from debug_agent.adapters.torch_xla.delivery import (
    Delivery,
    Source,
    deliver,
    lazy_tensors,
    read_now,
)

NEVER_SYNCED = "its tensors were never computed: results are read after torch_xla.sync()"
DISCARDED = "torch_xla discarded the pending ops, as it does when it exports or compiles a graph"


@dataclass(eq=False)
class _Tiled:
    """A sharded tensor, and what has been traced for all of its tiles together."""

    whole: Tensor
    counts: tuple[int, ...]
    copy: Tensor | None = None
    results: dict[bool, list[Tensor]] = field(default_factory=dict)


class LazyQueue(DeviceQueue):
    def __init__(self, reader: Worker, in_use: Callable[[], None]) -> None:
        super().__init__(reader)
        self._in_use = in_use
        self._pending: defaultdict[str, list[Delivery]] = defaultdict(list)
        self._computed: list[Delivery] = []
        """Scalars that were on the device already, and need no graph."""
        self._training = False
        self._tiles: Any = WeakIdKeyDictionary()
        self._windows: Any = WeakIdKeyDictionary()
        """For a tensor that we returned, the part of a shared one that is to be read instead."""
        self._originals: Any = WeakIdKeyDictionary()

    def pieces(self, tensor: Tensor) -> list[tuple[Tensor, Shard | None]]:
        self._training = self._training or torch.is_grad_enabled() or in_backward()
        if not xla_runtime.is_spmd():
            return [(tensor, None)]
        tensor = getattr(tensor, "global_tensor", tensor)  # what `mark_sharding` returns
        if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.numel():
            return [(tensor, None)]
        with unobserved():
            sharding = compat.sharding_text(tensor)
            found = spmd.tiling(sharding, tuple(tensor.shape), compat.local_devices())
            if found is None:
                return [(tensor, None)]
            tiled = _Tiled(tensor, found[0])
            pieces: list[tuple[Tensor, Shard | None]] = []
            for tile in found[1]:
                # Only its description is used: computing a slice would move it between devices.
                pieces.append((piece := tensor.detach()[tile.box], tile.shard))
                self._tiles[piece] = tiled, tile
            return pieces

    def reduce(self, tensor: Tensor, checksum: bool) -> list[Tensor]:
        if tensor not in self._tiles:
            return reductions.statistics(tensor, checksum)
        tiled, tile = self._tiles[tensor]
        if checksum not in tiled.results:
            tiled.results[checksum] = reductions.statistics(tiled.whole, checksum, tiled.counts)
        split = zip(tile.place, tiled.counts, strict=True)
        box = tuple(slice(index, index + 1) for index, count in split if count > 1)
        return [self._window(Source(result, box, flat=True)) for result in tiled.results[checksum]]

    def snapshot(self, tensor: Tensor) -> Tensor:
        if tensor in self._tiles:
            tiled, tile = self._tiles[tensor]
            if tiled.copy is None:
                tiled.copy = tiled.whole.detach().clone()
            return self._window(Source(tiled.copy, tile.box))
        scalar = compat.is_lazy(tensor) and tensor.numel() == 1
        computed = scalar and compat.has_data(tensor) and compat.is_functional(tensor)
        copy = tensor.detach().clone()
        if computed:
            self._originals[copy] = compat.current_value(tensor)
        return copy

    def hold(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        copy = self.snapshot(tensor)
        source = self._windows.get(copy) or Source(copy)
        self._in_use()
        with self._lock:
            waiting = self._pending[str(tensor.device)]
            if len(waiting) < MAX_WAITING:
                waiting.append(Delivery([source], lambda _: None, lambda _: None, stays=True))
        return partial(read_now, source)

    def add(self, device: torch.device, transfer: Transfer) -> None:
        self._in_use()
        with self._lock:
            if all(t in self._originals for t in transfer.tensors if compat.is_lazy(t)):
                # Their copies would give an otherwise empty sync a graph to run.
                sources = [Source(self._originals.get(t, t)) for t in transfer.tensors]
                line = self._computed
            else:
                sources = [self._windows.get(t) or Source(t) for t in transfer.tensors]
                line = self._pending[str(device)]
            if len(line) < MAX_WAITING:
                line.append(Delivery(sources, transfer.arrived, transfer.lost))
            else:
                transfer.lost(NEVER_SYNCED)

    def send(self) -> None:
        """Reads only what has been computed unannounced, as in torch_xla's eager mode."""
        for device, waiting in list(self._pending.items()):
            if waiting and (compat.is_eager() or all(map(compat.has_data, waiting[-1].lazy()))):
                self.read(self.take(device))

    def is_waiting(self, device: str) -> bool:
        return bool(self._pending.get(device))

    def needs_early_read(self, device: str, read: list[Tensor]) -> bool:
        """Whether our results must ride with a read, since a sync with work may never follow.

        In training it does follow, and results that stay with it keep the step's graph the same.
        """
        if not self._training:
            return True
        ours = lazy_tensors(self._pending[device])
        return compat.count_pending(device) <= sum(compat.are_pending([*ours, *read]))

    def take(self, device: str) -> list[Delivery]:
        """For a graph that is about to compute them. Follow with `read`."""
        with self._lock:
            self._training = False
            return self._pending.pop(device, [])

    def read(self, deliveries: list[Delivery]) -> None:
        """The reader thread waits for the device, so tracing goes on."""
        if deliveries:
            self._reader.submit(lambda: deliver(deliveries))

    def read_computed(self) -> None:
        """Call before a graph may take over their buffers. It would wait for the device too."""
        with self._lock:
            computed, self._computed = self._computed, []
            self._originals.clear()
        for delivery in [d for d in computed if not all(map(compat.has_data, d.lazy()))]:
            computed.remove(delivery)
            delivery.lost("a collective overwrote its tensor before it was read")
        if computed:
            deliver(computed)

    def discard(self, reason: str) -> None:
        for device in list(self._pending):
            for delivery in self.take(device):
                delivery.lost(reason)

    def _window(self, source: Source) -> Tensor:
        self._windows[handle := source.tensor.detach()] = source
        return handle

"""Measures lazy tensors. The results become extra outputs of a graph the program runs anyway."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch_xla import runtime as xla_runtime

from debug_agent.adapters.sdk import Shard, WeakKeys, Worker
from debug_agent.adapters.torch.compat import in_backward, unobserved, version_of
from debug_agent.adapters.torch.measure.device import MAX_WAITING, DeviceQueue, Transfer
from debug_agent.adapters.torch_xla import compat, reductions, spmd
from debug_agent.adapters.torch_xla.delivery import (
    PendingRead,
    Source,
    deliver,
    lazy_tensors,
    read_now,
)

NEVER_SYNCED = "its tensors were never computed: results are read after torch_xla.sync()"
DISCARDED = "torch_xla discarded the pending ops, as it does when it exports or compiles a graph"
MANY_TENSORS = 150
SLOW_TO_COMPILE = (
    f"one torch_xla graph measures over {MANY_TENSORS} tensors, and may take minutes to compile; "
    'narrow the `match` of probes and rules, as to "**.layers.*"'
)


@dataclass(eq=False)
class _Tiled:
    """A sharded tensor, and what has been traced for all of its tiles together."""

    whole: Tensor
    counts: tuple[int, ...]
    copy: Tensor | None = None
    results: dict[tuple[bool, bool], list[Tensor]] = field(default_factory=dict)


class LazyQueue(DeviceQueue):
    def __init__(
        self,
        reader: Worker,
        in_use: Callable[[], None],
        is_unwanted: Callable[[], bool],
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(reader)
        self._in_use = in_use
        self._warn = warn
        self._is_unwanted = is_unwanted
        self._pending: defaultdict[str, list[PendingRead]] = defaultdict(list)
        self._computed: list[PendingRead] = []
        """Scalars that were on the device already, and need no graph."""
        self._training = False
        self._tiles: Any = WeakKeys()
        self._windows: Any = WeakKeys()
        """Maps a handle that we returned to the slice of a shared tensor to read in its place."""
        self._originals: Any = WeakKeys()
        """Maps our copy of a scalar, such as the loss, to the program's own tensor."""

    def pieces(self, tensor: Tensor) -> list[tuple[Tensor, Shard | None]]:
        self._training = self._training or torch.is_grad_enabled() or in_backward()
        if compat.faults or not xla_runtime.is_spmd():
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
                # Only the slice's metadata is used: computing it would move data between devices.
                pieces.append((piece := tensor.detach()[tile.box], tile.shard))
                self._tiles[piece] = tiled, tile
            return pieces

    def reduce(self, tensor: Tensor, checksum: bool, histogram: bool = False) -> list[Tensor]:
        compat.require_compatible()
        if tensor not in self._tiles:
            return reductions.statistics(tensor, checksum, histogram)
        tiled, tile = self._tiles[tensor]
        if (wanted := (checksum, histogram)) not in tiled.results:
            tiled.results[wanted] = reductions.statistics(tiled.whole, *wanted, tiled.counts)
        split = zip(tile.position, tiled.counts, strict=True)
        box = tuple(slice(index, index + 1) for index, count in split if count > 1)
        return [self._window(Source(result, box, flat=True)) for result in tiled.results[wanted]]

    def snapshot(self, tensor: Tensor) -> Tensor:
        compat.require_compatible()
        if tensor in self._tiles:
            tiled, tile = self._tiles[tensor]
            if tiled.copy is None:
                tiled.copy = tiled.whole.detach().clone()
            return self._window(Source(tiled.copy, tile.box))
        copy = tensor.detach().clone()
        scalar = compat.is_lazy(tensor) and tensor.numel() == 1 and compat.is_functional(tensor)
        # A scalar that is updated in place gives its buffer to the next graph, and needs a copy.
        if scalar and (compat.has_data(tensor) or not version_of(tensor)):
            self._originals[copy] = compat.current_value(tensor)
        return copy

    def hold(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        copy = self.snapshot(tensor)
        source = self._windows.get(copy) or Source(copy)
        self._in_use()
        with self._lock:
            waiting = self._pending[str(tensor.device)]
            if len(waiting) < MAX_WAITING:
                waiting.append(PendingRead([source], lambda _: None, lambda _: None, is_held=True))
        return partial(read_now, source)

    def add(self, device: torch.device, transfer: Transfer) -> None:
        self._in_use()
        with self._lock:
            originals = (self._originals.get(t) for t in transfer.tensors if compat.is_lazy(t))
            if all(own is not None and compat.has_data(own) for own in originals):
                # Their copies would give an otherwise empty sync a graph to run.
                sources = [Source(self._originals.get(t, t)) for t in transfer.tensors]
                queue = self._computed
            else:
                sources = [self._windows.get(t) or Source(t) for t in transfer.tensors]
                queue = self._pending[str(device)]
            if len(queue) >= MANY_TENSORS and queue is not self._computed:
                self._warn(SLOW_TO_COMPILE)
            if len(queue) < MAX_WAITING:
                queue.append(
                    PendingRead(sources, transfer.arrived, transfer.lost, self._is_unwanted())
                )
            else:
                transfer.lost(NEVER_SYNCED)

    def send(self) -> None:
        """Reads only results computed without a launch that we saw, as in eager mode."""
        for device, waiting in list(self._pending.items()):
            if waiting and (compat.faults or _is_computed(waiting[-1])):
                self.read(self.take(device))

    def is_waiting(self, device: str) -> bool:
        return bool(self._pending.get(device))

    def needs_early_read(self, device: str, read: list[Tensor]) -> bool:
        """True if our results must join an early read's graph, since no sync may follow.

        In training a sync does follow, and waiting for it keeps the step's graph the same.
        """
        if not self._training:
            return True
        ours = lazy_tensors(self._pending[device])
        return compat.count_pending(device) <= sum(compat.are_pending([*ours, *read]))

    def take(self, device: str) -> list[PendingRead]:
        """Pops the pending reads, for a graph about to compute them. Pass them to `read` next."""
        with self._lock:
            self._training = False
            return [self._without_copy(read) for read in self._pending.pop(device, [])]

    def read(self, reads: list[PendingRead]) -> None:
        """The reader thread waits for the device, so tracing goes on."""
        if compat.faults:  # we cannot tell whether they were computed
            for pending_read in reads:
                pending_read.lost(compat.describe_faults())
        elif reads:
            self._reader.submit(lambda: deliver(reads))

    def read_computed(self) -> None:
        """Reads the scalars in `_computed`. Call it before a graph may donate their buffers.

        This waits for the device, but that graph would wait too.
        """
        with self._lock:
            computed, self._computed = self._computed, []
        if compat.faults:
            self.read(computed)
            return
        for pending_read in [d for d in computed if not all(map(compat.has_data, d.lazy()))]:
            computed.remove(pending_read)
            pending_read.lost("a collective overwrote its tensor before it was read")
        if computed:
            deliver(computed)

    def discard(self, reason: str) -> None:
        for device in list(self._pending):
            for pending_read in self.take(device):
                pending_read.lost(reason)

    def _without_copy(self, read: PendingRead) -> PendingRead:
        """Reads a scalar itself, unless a collective has overwritten it. If the program keeps the
        scalar alive, the graph then has no further output, and is the one that runs without us."""
        copy = read.sources[0].tensor
        own = None if read.is_held or len(read.sources) > 1 else self._originals.get(copy)
        if own is None or compat.faults or compat.node_of(own) != compat.node_of(copy):
            return read
        return read._replace(sources=[Source(own)])

    def _window(self, source: Source) -> Tensor:
        self._windows[handle := source.tensor.detach()] = source
        return handle


def _is_computed(pending_read: PendingRead) -> bool:
    return compat.is_eager() or all(map(compat.has_data, pending_read.lazy()))

"""Results on lazy tensors. As live tensors they become outputs of the step's own graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from debug_agent.adapters.core.worker import Worker
from debug_agent.adapters.torch.device import MAX_WAITING, DeviceQueue, Transfer
from debug_agent.adapters.torch.tensors import as_array
from debug_agent.adapters.torch_xla import compat

NEVER_SYNCED = "its tensors were never computed: results are read after torch_xla.sync()"


class LazyQueue(DeviceQueue):
    part_size = 1 << 30  # XLA fuses the temporaries away; counts must fit a TPU's 32 bits

    def __init__(self, reader: Worker, await_sync: Callable[[], None]) -> None:
        super().__init__(reader)
        self._await_sync = await_sync

    def snapshot(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    def add(self, device: torch.device, transfer: Transfer) -> None:
        if len(self._waiting) >= MAX_WAITING:
            transfer.lost(NEVER_SYNCED)
            return
        with self._lock:
            self._waiting.append((None, transfer))
        self._await_sync()

    def send(self) -> None:
        """Reading before the program's own sync would run the graph an extra time."""

    def read(self) -> None:
        """Call after a sync. The reader thread waits for the device, so tracing goes on."""
        transfers = self._take()

        def finish() -> None:
            lazy = [tensor for t in transfers for tensor in t.tensors if not tensor.is_cpu]
            on_host = dict(zip(map(id, lazy), compat.to_host(lazy), strict=True))
            for transfer in transfers:
                copies = [on_host.get(id(tensor), tensor) for tensor in transfer.tensors]
                transfer.arrived([as_array(copy.contiguous()) for copy in copies])

        if transfers:
            self._reader.submit(finish)

    def discard(self) -> None:
        for transfer in self._take():
            transfer.lost(NEVER_SYNCED)

    def _take(self) -> list[Transfer]:
        with self._lock:
            waiting, self._waiting = self._waiting, []
        return [transfer for _, transfer in waiting]

"""Tensors on an accelerator: reduce them there, and bring the results over once a step."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from debug_agent.adapters.core import portable
from debug_agent.adapters.core.rows import Shard
from debug_agent.adapters.core.worker import Worker
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.tensors import as_array, dense_copy

MAX_WAITING = 20_000


@dataclass(frozen=True)
class Transfer:
    """Tensors on their way to the host, and what to do when they arrive, or never will."""

    tensors: list[Tensor]
    arrived: Callable[[list[NDArray[Any]]], None]
    lost: Callable[[str], None]


class DeviceQueue:
    """For devices that run ops in stream order. Call it under `compat.unobserved`."""

    part_size = 1 << 24
    """Larger tensors are reduced in parts, which bounds the temporaries on the device."""

    def __init__(self, reader: Worker) -> None:
        self._reader = reader
        self._lock = threading.RLock()  # backward passes run on a thread of each device
        self._waiting: list[tuple[torch.Stream | None, Transfer]] = []

    def pieces(self, tensor: Tensor) -> list[tuple[Tensor, Shard | None]]:
        """The parts of a tensor that get a row each."""
        return [(tensor, None)]

    def reduce(self, tensor: Tensor, checksum: bool) -> list[Tensor]:
        """For each part of a non-empty tensor, the integers and the floats of `portable.reduce`."""
        narrow = tensor.itemsize < 4 or tensor.dtype is torch.float32 or tensor.is_mps
        flat = tensor.detach().resolve_neg().reshape(-1)
        results = []
        for start in range(0, flat.numel(), self.part_size):
            part = flat[start : start + self.part_size]
            counts, floats = portable.reduce(torch, part.float() if narrow else part.double())
            if checksum:
                counts.append(self._checksum(part, start))
            results += [torch.stack(counts), torch.stack(floats)]
        return results

    @staticmethod
    def _checksum(part: Tensor, start: int) -> Tensor:
        part = part.as_strided(part.shape, [1]) if len(part) == 1 else part.contiguous()
        if part.itemsize < 4:
            bits = part.view(torch.uint8 if part.itemsize == 1 else torch.int16)
            words = bits.int() & 0xFFFF
        else:
            words, start = part.view(torch.int32), start * (part.itemsize // 4)
        positions = torch.arange(start + 1, start + 1 + len(words), device=part.device).int()
        total: Tensor = portable.checksum(torch, words, positions)
        return total

    def snapshot(self, tensor: Tensor) -> Tensor:
        """A copy that later writes to `tensor` do not reach."""
        return dense_copy(tensor, "cpu")

    def hold(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Keeps a copy on the device. Calling the result brings it over, and waits for it."""
        twin = tensor.detach().clone()

        def read() -> NDArray[Any]:
            with compat.unobserved():
                return as_array(twin.cpu().resolve_conj().resolve_neg().contiguous())

        return read

    def add(self, device: torch.device, transfer: Transfer) -> None:
        stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        with self._lock:
            self._waiting.append((stream, transfer))
        if len(self._waiting) >= MAX_WAITING:
            self.send()

    def send(self) -> None:
        """Queues one copy for each stream and dtype; the reader thread waits for them."""
        with self._lock:
            waiting, self._waiting = self._waiting, []
        by_stream: defaultdict[torch.Stream | None, list[Transfer]] = defaultdict(list)
        for stream, transfer in waiting:
            by_stream[stream].append(transfer)
        for stream, transfers in by_stream.items():
            with stream or nullcontext(), compat.unobserved():
                self._send(stream, transfers)

    def _send(self, stream: torch.Stream | None, transfers: list[Transfer]) -> None:
        small: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
        for tensor in (tensor for transfer in transfers for tensor in transfer.tensors):
            if tensor.dim() == 1 and len(tensor) <= 8 and (stream is None or not tensor.is_cpu):
                small[tensor.dtype].append(tensor)
        on_host: dict[int, Tensor] = {}
        for group in small.values():
            pieces = dense_copy(torch.cat(group), "cpu").split_with_sizes([len(t) for t in group])
            on_host.update(zip(map(id, group), pieces, strict=True))
        jobs = [(t.arrived, [on_host.get(id(x), x) for x in t.tensors]) for t in transfers]
        copied = None if stream is None else stream.record_event()

        def finish() -> None:
            if copied is not None:
                copied.synchronize()
            for arrived, tensors in jobs:
                arrived([as_array(tensor) for tensor in tensors])

        self._reader.submit(finish)

"""Statistics that are only for our own checks: never stored, and never waited for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch.measure import tensors
from debug_agent.adapters.torch.measure.shards import local_part
from debug_agent.adapters.torch.measurer import Measurer, Piece
from debug_agent.protos.summary import MEASURED, Summary

SMALL = 1 << 14
"""A tensor of this size is copied from its device, in one op, rather than reduced there."""


@dataclass
class Peek:
    summary: Summary | None = None
    """From a device it comes after the step's end. It stays None if the tensor cannot be read."""


class Peeks:
    def __init__(self, recorder: sdk.Recorder, measurer: Measurer) -> None:
        self._recorder = recorder
        self._measurer = measurer

    def __call__(self, tensor: Tensor, checksum: bool = False) -> Peek:
        peek, (part, _) = Peek(), local_part(tensor) or (tensor, None)

        def arrived(packed: bytes) -> None:
            if packed and (summary := Summary.unpack(packed)).flags & MEASURED:
                peek.summary = summary

        # On XLA a reading is part of the graph, which would then keep changing.
        if tensors.can_copy(part) and part.device.type != "xla":
            if self._measurer.is_captured(part):
                return peek
            if part.numel() <= SMALL and not (part.is_cpu and self._measurer.reads_host):
                result: bytes | sdk.Later[bytes] = partial(self._on_the_host, part, checksum)
            else:
                result = self._measurer.summarize(Piece(part), checksum)
            if isinstance(result, bytes):
                arrived(result)
            else:
                self._recorder.await_result(
                    self._recorder.readings, result, arrived, lambda _: None
                )
        return peek

    def _on_the_host(
        self,
        tensor: Tensor,
        checksum: bool,
        deliver: Callable[[bytes], None],
        lost: Callable[[str], None],
    ) -> None:
        def arrived(arrays: list[NDArray[Any]]) -> None:
            deliver(sdk.summarize_array(arrays[0], checksum))

        self._measurer.fetch([tensor], arrived, lost)

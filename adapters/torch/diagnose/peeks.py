"""Statistics that are only for our own checks: never stored, and never waited for."""

from dataclasses import dataclass

from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch.measure import tensors
from debug_agent.adapters.torch.measure.shards import local_part
from debug_agent.adapters.torch.measurer import Measurer, Piece
from debug_agent.protos.summary import MEASURED, Summary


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
            result = self._measurer.summarize(Piece(part), checksum)
            if isinstance(result, bytes):
                arrived(result)
            else:
                self._recorder.await_result(
                    self._recorder.readings, result, arrived, lambda _: None
                )
        return peek

    def is_immediate(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and self._measurer.reads_host

"""Notes the scalar that the program differentiates, without any loss scale."""

import math
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measure import tensors
from debug_agent.adapters.torch.measurer import Measurer
from debug_agent.adapters.torch.training.operands import Operands
from debug_agent.diagnosis.nonfinite.origin import GRAD_SCALE, LOSS

MAX_SERIES = 8
LEAST_FIRST_SCALE = 128
"""A loss that is multiplied by a power of two this large is taken to have a loss scaler."""


class Losses:
    def __init__(
        self, notes: sdk.Notes, recorder: sdk.Recorder, measurer: Measurer, operands: Operands
    ) -> None:
        self._notes = notes
        self._recorder = recorder
        self._measurer = measurer
        self._operands = operands
        self._series: dict[str, int] = {}
        """A number for each line that calls backward, since each has its own loss."""
        self._scaled: set[int] = set()
        self._by_scaler: tuple[int, Tensor] | None = None

    def scaled(self, loss: object, result: object) -> None:
        """GradScaler has multiplied a loss."""
        if isinstance(loss, Tensor) and loss.numel() == 1:
            with compat.unobserved():
                self._by_scaler = id(result), loss.detach()

    def differentiated(self, loss: Tensor, line: str) -> None:
        by_scaler, self._by_scaler = self._by_scaler, None
        if loss.numel() != 1 or not tensors.can_copy(loss):
            return
        if loss.device.type == "xla" and not self._notes.is_watched(LOSS):
            return  # it would become an output of the graph
        if (series := self._series.setdefault(line, len(self._series))) >= MAX_SERIES:
            return
        if by_scaler is not None and by_scaler[0] == id(loss):
            self._notes.store_loss(series, by_scaler[1])
        else:
            self._notes.store_loss(series, loss, self._unscaling(series, loss))

    def _unscaling(self, series: int, loss: Tensor) -> Callable[[float], float]:
        """Returns a function that divides the loss by its scale. A scaler of the program's own, or
        DeepSpeed's, shows as a constant factor in the loss's last op."""
        factor = self._operands.constant_factor(loss.grad_fn)
        stamp, scale = self._recorder.stamp(), [1.0]

        def arrived(arrays: list[NDArray[Any]]) -> None:
            value = float(arrays[0].item())
            is_large = value >= (1 if series in self._scaled else LEAST_FIRST_SCALE)
            if is_large and math.frexp(value)[0] == 0.5:
                self._scaled.add(series)
                scale[0] = value
                if value > 1:  # an overflow at the least scale is not the scaler's doing
                    stamp.readings.notes[GRAD_SCALE] = value
                    self._recorder.row("notes", GRAD_SCALE, value, None, stamp=stamp)

        if factor is not None and tensors.can_copy(factor) and factor.device.type != "xla":
            # Fetched first, so that the scale arrives before the loss does.
            self._measurer.fetch([factor], arrived, lambda _reason: None)
        return lambda number: number / scale[0]

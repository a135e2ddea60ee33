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
from debug_agent.adapters.torch.modules.ops import INSTALLED
from debug_agent.adapters.torch.training.events import Backward, Subscriber
from debug_agent.adapters.torch.training.operands import Operands
from debug_agent.diagnosis.nonfinite.origin import GRAD_SCALE, LOSS

MAX_SERIES = 8
LEAST_FIRST_SCALE = 128
"""A loss that is multiplied by a power of two this large is taken to have a loss scaler."""


class Losses(Subscriber):
    def __init__(
        self, notes: sdk.Notes, recorder: sdk.Recorder, measurer: Measurer, operands: Operands
    ) -> None:
        self._notes = notes
        self._recorder = recorder
        self._measurer = measurer
        self._operands = operands
        self._series: dict[tuple[str, int] | None, int] = {}
        """A number for each of the user's lines that calls backward: each has its own loss."""
        self._scaled: set[int] = set()

    def before_backward(self, backward: Backward) -> None:
        if (loss := backward.loss) is None:
            return
        value: Tensor | float = loss
        if loss.is_cpu and self._measurer.reads_host and not compat.is_wrapped(loss):
            value = compat.item(loss)
        elif not tensors.can_copy(loss) or (
            tensors.is_xla(loss) and not self._notes.is_watched(LOSS)
        ):
            return  # on XLA it would become an output of the graph
        frame = INSTALLED.user_frame()
        line = frame and (frame.f_code.co_filename, frame.f_lineno)
        if (series := self._series.setdefault(line, len(self._series))) < MAX_SERIES:
            self._notes.store_loss(series, value, self._unscaling(series, loss))

    def _unscaling(self, series: int, loss: Tensor) -> Callable[[float], float]:
        """Returns a function that divides the loss by its scale. A scaler of the program's own, or
        DeepSpeed's, shows as a constant factor in the loss's last op."""
        factor = self._operands.constant_factor(loss.grad_fn)
        if factor is None or not tensors.can_copy(factor) or tensors.is_xla(factor):
            return float
        stamp, scale = self._recorder.stamp(), [1.0]

        def arrived(arrays: list[NDArray[Any]]) -> None:
            value = float(arrays[0].item())
            is_large = value >= (1 if series in self._scaled else LEAST_FIRST_SCALE)
            if is_large and math.frexp(value)[0] == 0.5:
                self._scaled.add(series)
                scale[0] = value
                if value > 1:  # an overflow at the least scale is not the scaler's doing
                    stamp.readings.notes[GRAD_SCALE] = value
                    self._recorder.note(stamp, GRAD_SCALE, value)

        # Fetched first, so that the scale arrives before the loss does.
        self._measurer.fetch([factor], arrived, lambda _reason: None)
        return lambda number: number / scale[0]

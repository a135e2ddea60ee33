"""Follows GradScaler, which offers no hook: a step that it skips still counts, and is no fault."""

import functools
from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_compiling
from torch.optim import Optimizer

from debug_agent.adapters.core.notes import store_note
from debug_agent.adapters.core.recorder import Stamp
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.torch import compat
from debug_agent.protos.faults import GRAD_SCALE


class Scalers:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._stepped = False
        self._original: Callable[..., Any] = GradScaler.step

        @functools.wraps(self._original)
        def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or runtime.closed or not scaler.is_enabled():
                return self._original(scaler, optimizer, *args, **kwargs)
            self._before(scaler)
            result = self._original(scaler, optimizer, *args, **kwargs)
            self._after(optimizer)
            return result

        self._step: object = step
        GradScaler.step = step  # type: ignore[method-assign, assignment]

    def optimizer_called(self, optimizer: Optimizer) -> None:
        """A fused optimizer is always called, and is told on the device whether to do nothing."""
        self._stepped = True
        found = getattr(optimizer, "found_inf", None)
        if found is not None and (owner := self._runtime.frameworks.owner(found)):
            stamp = self._runtime.recorder.stamp()
            owner[1].fetch(found, lambda array: self._skipped(stamp) if array.any() else None)

    def close(self) -> None:
        if GradScaler.step is self._step:  # else another wrapper is on top, and ours goes idle
            GradScaler.step = self._original  # type: ignore[method-assign]

    def _before(self, scaler: GradScaler) -> None:
        with self._runtime.guard:
            self._stepped = False
            self._runtime.begin_step()
            store_note(self._runtime, GRAD_SCALE, compat.scale_of(scaler))

    def _after(self, optimizer: Optimizer) -> None:
        with self._runtime.guard:
            if not self._stepped:
                self._skipped(self._runtime.recorder.stamp())
                self._runtime.signal("optimizer", optimizer)

    def _skipped(self, stamp: Stamp) -> None:
        message = "GradScaler found a gradient that is not finite, and skipped the step"
        self._runtime.recorder.event("skipped", message, cause="GradScaler", stamp=stamp)

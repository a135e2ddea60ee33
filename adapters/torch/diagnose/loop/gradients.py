"""Gradients that are never cleared, or that no update ever uses."""

from torch.optim import Optimizer

from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.diagnose.loop.check import (
    PATIENCE,
    Check,
    first_with_gradient,
    gradient_of,
    weights_of,
)
from debug_agent.adapters.torch.diagnose.peeks import Peek

PASSES_WITHOUT_UPDATE = 16


class _FollowsOneGradient(Check):
    _last: tuple[int, int, int] | None = None
    """The weight's position, and the gradient's id and version, after the last pass or update."""

    def remember(self, optimizer: Optimizer) -> None:
        found = first_with_gradient(optimizer)
        self._last = found and (found[0], id(found[1]), compat.version_of(found[1]))

    def is_untouched(self, optimizer: Optimizer) -> bool:
        if self._last is None:
            return False
        weights = weights_of(optimizer)[self._last[0] :]
        gradient = gradient_of(weights[0]) if weights else None
        return gradient is not None and self._last[1:] == (
            id(gradient),
            compat.version_of(gradient),
        )


class Uncleared(_FollowsOneGradient):
    _was_cleared = True
    _was_added_to = False
    """Whether a backward pass added to the gradient. A master weight's is overwritten instead."""
    _streak = 0
    _peeks: tuple[Peek, ...] = ()

    def before_backward(self, optimizer: Optimizer) -> None:
        if self._last and not self._was_cleared:
            self._was_cleared = not self.is_untouched(optimizer)
            # Zeroing through `.data` leaves the version as it was, so only the values can tell.
            if not self._was_cleared and (found := first_with_gradient(optimizer)):
                self._peeks = (*self._peeks[-4 * PATIENCE :], self.loop.peek(found[1]))

    def after_backward(self, optimizer: Optimizer) -> None:
        if not self._was_cleared:
            self._was_added_to |= not self.is_untouched(optimizer)
            self.remember(optimizer)

    def after_update(self, optimizer: Optimizer, number: int) -> None:
        known = [peek.summary for peek in self._peeks if peek.summary]
        if self._was_cleared or any(summary.zeros == summary.numel for summary in known):
            self._streak, self._peeks = 0, ()
        elif known and self._was_added_to:
            self._streak += 1
        if self._streak == PATIENCE:
            message = (
                f"The gradients are never cleared: {PATIENCE} updates in a row used old ones too"
            )
            advice = "call optimizer.zero_grad() after each update"
            self.loop.report("uncleared", message, advice, is_fault=True)
        self.remember(optimizer)
        self._was_cleared, self._was_added_to = self._last is None, False


class NeverStepped(_FollowsOneGradient):
    _passes = 0
    _has_stepped = False
    _peeks: tuple[Peek, ...] = ()

    def before_backward(self, optimizer: Optimizer) -> None:
        # Gradients that pile up are being accumulated, and an update may yet come.
        if not self._has_stepped and self._last and not self.is_untouched(optimizer):
            self._passes += 1

    def after_backward(self, optimizer: Optimizer) -> None:
        if self._has_stepped or self._passes > PASSES_WITHOUT_UPDATE:
            return
        self.remember(optimizer)
        if self._last is None or not self._passes:
            return
        trained = next(w for w in weights_of(optimizer) if gradient_of(w) is not None)
        self._peeks = (*self._peeks[-PATIENCE:], self.loop.peek(trained, checksum=True))
        known = [peek.summary.checksum for peek in self._peeks if peek.summary]
        if self._passes == PASSES_WITHOUT_UPDATE and len(known) > 1 and len(set(known)) == 1:
            message = (
                f"No weight changes: gradients were computed and cleared {self._passes} times, "
                f"but the step() of {type(optimizer).__name__} is never called"
            )
            advice = "call optimizer.step() between backward() and zero_grad()"
            self.loop.report("no_update", message, advice, is_fault=not self.loop.is_training)

    def before_update(self, optimizer: Optimizer, number: int) -> None:
        self._has_stepped = True

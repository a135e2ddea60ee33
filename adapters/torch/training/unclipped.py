"""The tensor `unclipped_grad`.

Clipping by hand is arithmetic on `grad` like any other, and no backward pass says that it is the
step's last. So a step that asks copies the gradients after each pass, and records the last copies
when the optimizer runs. Where clipping announces itself, as PyTorch's and a library's do, the
gradients are read at that moment in place of their copies, and later steps make no copy of them.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measure.shards import Parts, is_dtensor, local_part
from debug_agent.adapters.torch.modules.models import Models
from debug_agent.adapters.torch.training.events import Backward, Subscriber
from debug_agent.adapters.torch.training.parameters import Parameters, Target
from debug_agent.adapters.torch.training.ties import Ties, held_by
from debug_agent.diagnosis.nonfinite.origin import GRAD_SCALE

KIND = "unclipped_grad"
AVERAGED_BY_HAND = (
    "the ranks may average their gradients by hand, so unclipped_grad is read as the optimizer "
    "steps; it only comes before clipping that torch.nn.utils does, and not torch_xla's"
)
NO_BACKWARD = (
    "no uncompiled call of backward() was seen, so unclipped_grad is read as the optimizer steps; "
    "it only comes before uncompiled clipping that torch.nn.utils does"
)

Scale = Tensor | float | None


@dataclass
class _Left:
    """What the last backward pass has left of one gradient."""

    copy: Tensor | Parts | None
    scale: Scale
    is_unscaled: bool
    """Whether the gradient itself, unlike the copy, can be taken to have lost the loss scale."""


class Unclipped(Subscriber):
    def __init__(
        self, runtime: sdk.Runtime, parameters: Parameters, models: Models, ties: Ties
    ) -> None:
        self._steps, self._recorder = runtime.steps, runtime.recorder
        self._resolver = runtime.resolver
        self._parameters = parameters
        self._models = models
        self._ties = ties
        self._scale: Tensor | None = None
        """GradScaler's scale, if it has scaled a loss in this step."""
        self._has_seen_backward = False
        self._left: dict[int, _Left] = {}
        self._recorded: set[int] = set()
        self._announced: set[int] = set()
        """The weights that `torch.nn.utils` clipped last time. By id, like the two above."""
        self._versions: dict[int, tuple[int, int] | None] = {}
        """Those of the gradients before the running backward pass."""

    def loss_scaled(self, loss: object, scaled: object, scale: Tensor | None) -> None:
        self._scale = scale

    def library_update_began(self) -> None:
        self._recorded.clear()

    def library_clips(self, scale: float = 1, given: dict[int, Tensor] | None = None) -> None:
        """For a library that is about to clip the gradients which it has made ready: those that
        are `given`, by the ids of their masters, or else all that there are."""
        tied = self._ties.now()
        found = [(t, w, tied.gradient(w, given)) for t, w in self._waiting() if tied.has(w)]
        self._record([(t, w, _unscaled(g, scale)) for t, w, g in found if g is not None])

    def averaged(self, weights: Iterable[Tensor]) -> None:
        """For a library that has finished these gradients after their backward pass."""
        if found := self._parameters.find(KIND):
            own = set(map(id, weights))
            self._copy([(target, weight) for target, weight in found if id(weight) in own])

    def before_backward(self, backward: Backward) -> None:
        self._has_seen_backward = True
        if found := self._parameters.find(KIND):
            self._versions = {id(weight): _version(weight) for _, weight in found}

    def after_backward(self) -> None:
        # A pass through one model must not renew the copies of another, which may be clipped.
        if found := self._parameters.find(KIND):
            before = self._versions
            self._copy([(t, w) for t, w in found if _version(w) not in (None, before.get(id(w)))])

    def gradients_unscaled(self, optimizer: Optimizer) -> None:
        for key in held_by(optimizer) & self._left.keys() if self._left else ():
            self._left[key].is_unscaled = True

    def before_clipping(self, gradients: Sequence[Tensor]) -> None:
        ready, found = [], self._waiting()
        clipped = set(map(id, gradients)) if found else ()
        for target, weight in found:
            if weight.is_leaf and weight.grad is not None and id(weight.grad) in clipped:
                left = self._left.get(id(weight))
                scale = None if left is None or left.is_unscaled else left.scale
                ready.append((target, weight, _unscaled(weight.grad, scale)))
                self._announced.add(id(weight))
        self._record(ready)

    def update_skipped(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None:
            self.gradients_final(optimizer)

    def gradients_final(self, optimizer: Optimizer) -> None:
        if (found := self._waiting()) or self._recorded:
            self._finish(found, self._ties.now().held_by(optimizer))
            self._recorded -= held_by(optimizer)  # a step may hold several updates

    def step_ended(self) -> None:
        """An optimizer that has not run in this step may still be accumulating."""
        if self._left:
            served = self._ties.now().served_by(self._parameters.optimizers())
            self._finish(self._waiting(), self._left.keys() - served, is_cleared=True)
        self._scale, self._has_seen_backward = None, False
        self._left.clear()
        self._recorded.clear()

    def _waiting(self) -> list[tuple[Target, Tensor]]:
        found = () if self._steps.script else self._parameters.find(KIND)
        return [(target, weight) for target, weight in found if id(weight) not in self._recorded]

    def _finish(
        self, found: list[tuple[Target, Tensor]], chosen: Container[int], is_cleared: bool = False
    ) -> None:
        """`is_cleared` if the gradients may have been used and cleared by now."""
        tied, ready = self._ties.now(), []
        for target, weight in (pair for pair in found if id(pair[1]) in chosen):
            self._announced.discard(id(weight))
            left, gradient = self._left.get(id(weight)), tied.gradient(weight)
            if gradient is None and not is_cleared:  # the program has discarded it
                continue
            if left is not None and left.copy is not None:
                ready.append((target, weight, _unscaled(left.copy, left.scale)))
            elif gradient is not None:
                ready.append((target, weight, gradient))
                if doubt := "" if tied.has(weight) else self._doubt(target, weight):
                    sdk.explain_skip(target.request.probes, doubt)
        self._record(ready)

    def _doubt(self, target: Target, weight: Tensor) -> str:
        """Why a gradient of which there is no copy may have been clipped unseen."""
        if not self._is_averaged_in_backward(target, weight):
            return AVERAGED_BY_HAND
        return "" if self._has_seen_backward else NO_BACKWARD

    def _record(self, ready: list[tuple[Target, Tensor, Tensor | Parts]]) -> None:
        for _, weight, _ in ready:
            self._recorded.add(id(weight))
            self._left.pop(id(weight), None)
        self._parameters.measure([(t, gradient) for t, _, gradient in ready], KIND, "backward")

    def _copy(self, found: list[tuple[Target, Tensor]]) -> None:
        tied, by_scaler = self._ties.now(), self._scale is not None
        scale = self._scale if by_scaler else self._recorder.readings.notes.get(GRAD_SCALE)
        for target, weight in {id(pair[1]): pair for pair in found}.values():
            if weight.grad is None or tied.has(weight):
                continue
            self._recorded.discard(id(weight))
            left = self._left[id(weight)] = _Left(None, scale, is_unscaled=not by_scaler)
            if id(weight) not in self._announced and self._is_averaged_in_backward(target, weight):
                left.copy = _map(weight.grad, torch.clone)

    def _is_averaged_in_backward(self, target: Target, weight: Tensor) -> bool:
        member = self._models.member_at(target.site)
        is_replicated = member is not None and member.model.is_replicated
        return self._resolver.world_size <= 1 or is_replicated or is_dtensor(weight)


def _version(weight: Tensor) -> tuple[int, int] | None:
    """Changes when a backward pass makes or adds to the gradient."""
    if not weight.is_leaf or (gradient := weight.grad) is None:
        return None
    return id(gradient), compat.version_of((local_part(gradient) or [gradient])[0])


def _unscaled(gradient: Tensor | Parts, scale: Scale) -> Tensor | Parts:
    if isinstance(scale, Tensor):
        return _map(gradient, lambda part: part / scale.to(part.device, non_blocking=True))
    return gradient if scale in (None, 1) else _map(gradient, lambda part: part / scale)


def _map(gradient: Tensor | Parts, function: Callable[[Tensor], Tensor]) -> Tensor | Parts:
    """Of a DTensor, only the local part: an op on the whole could run a collective."""
    if isinstance(gradient, Tensor) and (part := local_part(gradient)) is not None:
        gradient = Parts([part])
    with compat.grad_mode(False):
        if isinstance(gradient, Parts):
            return Parts((function(part), shard) for part, shard in gradient)
        return function(gradient)

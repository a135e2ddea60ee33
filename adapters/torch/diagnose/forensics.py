"""Passes model calls, backward passes and updates on to the parts that explain a bad run: the
noted loss, the `training_loop` checks, and `replay`."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.diagnose.loop.checks import LoopChecks
from debug_agent.adapters.torch.diagnose.model_calls import ModelCalls
from debug_agent.adapters.torch.diagnose.peeks import Peeks
from debug_agent.adapters.torch.diagnose.replay.replays import Replays
from debug_agent.adapters.torch.measurer import Measurer
from debug_agent.adapters.torch.modules.models import Member, Models
from debug_agent.adapters.torch.modules.ops import LIBRARY, user_frames
from debug_agent.adapters.torch.native._visits import Visits
from debug_agent.adapters.torch.training.losses import Losses
from debug_agent.adapters.torch.training.operands import Operands
from debug_agent.adapters.torch.training.parameters import Parameters
from debug_agent.protos.processes import is_installed


class Forensics:
    def __init__(
        self,
        runtime: sdk.Runtime,
        models: Models,
        measurer: Measurer,
        visits: Visits,
        parameters: Parameters,
    ) -> None:
        recorder, patches = runtime.recorder, runtime.frameworks.patches
        peeks = Peeks(recorder, measurer)
        operands = Operands(patches)
        self.losses = Losses(runtime.notes, recorder, measurer, operands)
        self.loop = LoopChecks(runtime, models, peeks)
        self._calls = ModelCalls(runtime.sites, recorder, runtime.tensors, measurer, visits)
        self.replays = Replays(runtime, models, self._calls, peeks, operands)
        self._guard, self._steps, self._rules = runtime.guard, runtime.steps, runtime.rules
        self._recorder = recorder
        self._parameters = parameters
        self._explained: object = None
        self._trains = True
        """`module.training` at the last model call that had gradients enabled."""
        patches.wrap(torch.autograd, "backward", self._backward)

    def model_announced(self, member: Member, module: nn.Module) -> None:
        """For every outermost call, in a compiled graph too."""
        if member.model.counts_steps and not self._steps.script:
            self._recorder.readings.set_mode(module.training, self._recorder.take_seq(0))
            if torch.is_grad_enabled():
                self._trains = module.training
                self.loop.model_called(module)

    def model_entered(self, member: Member, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._steps.script:
            return
        self._calls.entered(member.hooks.site, module, args)
        if member.model.counts_steps:
            self.replays.loss.model_entered()
            self.loop.batch_given(module, args)

    def model_left(self, member: Member, output: object) -> None:
        self._calls.left(output)
        if member.model.counts_steps and self._calls.replay_bytes and not self._steps.script:
            self.replays.loss.model_left()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._steps.script:
            return
        if self._calls.replay_bytes and not self.replays.update_frames:
            self.replays.update_frames = user_frames()
        self.explain()
        self.loop.before_update(optimizer)

    def explain(self) -> None:
        """If a rule is about to fire, gathers what the update would destroy."""
        self.replays.loss.stop()
        if self._steps.script or compat.in_backward():
            return
        readings = self._recorder.readings
        suspect = None if self._explained is readings else self._rules.foresee()
        if suspect is not None:
            self._explained = readings
            self._parameters.record_if_bad(suspect)
        self.replays.before_update(suspect)

    def end_step(self) -> None:
        self.explain()
        self._calls.forget()
        self._explained, self._calls.refusal = None, ""

    def close(self) -> None:
        self.replays.loss.stop()
        self._calls.forget()

    def _backward(
        self, backward: Callable[..., None], tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if is_compiling() or self._steps.script or compat.in_backward() or self._steps.dormant:
            return backward(tensors, *args, **kwargs)
        with self._guard:
            self._before_backward(tensors)
        try:
            backward(tensors, *args, **kwargs)
        finally:
            with self._guard:
                self.replays.loss.after_backward()
        with self._guard:
            self._parameters.small_gradients(bool(self._calls.recent))
            self.explain()
            self._calls.forget()
            self.loop.after_backward()
        return None

    def _before_backward(self, roots: object) -> None:
        self.replays.loss.stop()
        if self._recorder.readings.modes:
            self._recorder.readings.set_mode(self._trains, self._recorder.take_seq(0))
        if len(found := sdk.leaves(roots, Tensor)) == 1 and type(loss := found[0][1]) is Tensor:
            self.losses.differentiated(loss, _calling_line())
            self.replays.before_backward(loss)
        self.loop.before_backward([tensor for _, tensor in found])


def _calling_line() -> str:
    """The user's innermost line, since a library such as Accelerate calls backward for all."""
    stack = traceback.walk_stack(sys._getframe())
    files = ((frame.f_code.co_filename, line) for frame, line in stack)
    own = (
        f"{file}:{line}" for file, line in files if not (LIBRARY.holds(file) or is_installed(file))
    )
    return next(own, "")

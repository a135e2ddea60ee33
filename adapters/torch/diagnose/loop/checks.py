"""Tells the checks what the program does, while a `training_loop` rule is due."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.diagnose.loop.check import Check, Loop
from debug_agent.adapters.torch.diagnose.loop.coverage import Unoptimized, WithoutGradient
from debug_agent.adapters.torch.diagnose.loop.gradients import NeverStepped, Uncleared
from debug_agent.adapters.torch.diagnose.loop.inputs import EvalMode, SameBatch
from debug_agent.adapters.torch.diagnose.loop.updates import NoUpdate, StateReset
from debug_agent.adapters.torch.diagnose.peeks import Peeks
from debug_agent.adapters.torch.modules.models import Models
from debug_agent.adapters.torch.modules.ops import user_frames
from debug_agent.diagnosis.finding import Finding
from debug_agent.diagnosis.loop.evidence import Mistake
from debug_agent.diagnosis.nonfinite.origin import GRAD_SCALE

FOR_EACH_OPTIMIZER = (Uncleared, NeverStepped, NoUpdate, StateReset, WithoutGradient)
MAX_OPTIMIZERS = 16
MAX_CHANGES = 100_000
MAX_PARAMETERS_STORED = 100


class _Followed:
    def __init__(self, checks: list[Check]) -> None:
        self.updates = 0
        self.checks = checks


class LoopChecks:
    def __init__(self, runtime: sdk.Runtime, models: Models, peeks: Peeks) -> None:
        self.found_optimizers: Callable[[], list[Optimizer]] = list
        self.is_in_model: Callable[[], bool] = bool
        self.with_masters: sdk.WeakKeys[Optimizer, None] = sdk.WeakKeys()
        """Optimizers to which a library gives master copies and gradients, only while they step."""
        self._guard, self._sites, self._rules = runtime.guard, runtime.sites, runtime.rules
        self._steps, self._recorder = runtime.steps, runtime.recorder
        self._loop = loop = Loop(models, peeks, self._report, self._optimizers)
        self._followed: sdk.WeakKeys[Optimizer, _Followed] = sdk.WeakKeys()
        self._unoptimized, self._eval_mode = Unoptimized(loop), EvalMode(loop)
        self._same_batch = SameBatch(loop, self._store_batches)
        self._reported: set[tuple[str, bool]] = set()
        self._time = itertools.count()
        self._handles = [
            nn.modules.module.register_module_module_registration_hook(self._child_added),
            nn.modules.module.register_module_parameter_registration_hook(self._weight_added),
        ]
        runtime.frameworks.patches.on_undo(self.close)
        runtime.frameworks.patches.wrap(Optimizer, "add_param_group", self._add_param_group)

    def now(self) -> int:
        """A counter that orders the making of optimizers and modules."""
        return next(self._time)

    def made_at(self, optimizer: Optimizer) -> int:
        return self._loop.made_at.get(optimizer, (-1, []))[0]

    def model_called(self, module: nn.Module) -> None:
        if self._due():
            if self._loop.is_resumed is None:
                self._loop.is_resumed = self._steps.source == "user" and self._steps.number > 0
            self._eval_mode.model_called(module)

    def batch_given(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled() and self._due():
            self._same_batch.batch_given(module, args)

    def before_backward(self, roots: list[Tensor]) -> None:
        if self._due():
            self._loop.is_training |= GRAD_SCALE in self._recorder.readings.notes
            if not self.with_masters:
                self._unoptimized.before_backward(roots)
            self._each(lambda check, optimizer: check.before_backward(optimizer))

    def after_backward(self) -> None:
        if self._due():
            self._each(lambda check, optimizer: check.after_backward(optimizer))

    def before_update(self, optimizer: Optimizer) -> None:
        # An optimizer that steps inside the backward pass has one weight, and clears it itself.
        if compat.in_backward() or not (states := self._due()):
            return
        self._recorder.count(states)
        loop, followed = self._loop, self._follow(optimizer)
        followed.updates += 1
        for check in followed.checks:
            check.before_update(optimizer, followed.updates)
        self._eval_mode.before_update(optimizer)
        # With several optimizers, the model-wide checks follow the optimizer that steps most.
        if followed.updates == max(other.updates for other in self._followed.values()) and (
            followed.updates > loop.updates or len(self._followed) == 1
        ):
            loop.updates += 1
            if not self.with_masters:
                self._unoptimized.before_update(optimizer)
            self._same_batch.before_update()

    def after_update(self, optimizer: Optimizer) -> None:
        if not (compat.in_backward() or self._steps.script) and self._due():
            followed = self._follow(optimizer)
            for check in followed.checks:
                check.after_update(optimizer, followed.updates)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        for followed in self._followed.pop_values():
            for check in followed.checks:
                check.close()

    def _due(self) -> sdk.Probes:
        return tuple(s for s in self._sites.due if s.rule and s.rule.checks and not s.is_shadow)

    def _optimizers(self) -> list[Optimizer]:
        return list({*self.found_optimizers(), *self._loop.made_at})

    def _follow(self, optimizer: Optimizer) -> _Followed:
        if optimizer not in self._followed:
            kinds = () if optimizer in self.with_masters else FOR_EACH_OPTIMIZER
            self._followed[optimizer] = _Followed([kind(self._loop) for kind in kinds])
        return self._followed[optimizer]

    def _each(self, action: Callable[[Check, Optimizer], None]) -> None:
        optimizers = self.found_optimizers()
        for optimizer in optimizers if len(optimizers) <= MAX_OPTIMIZERS else ():
            for check in self._follow(optimizer).checks:
                action(check, optimizer)

    def _report(
        self, check: str, message: str, advice: str, *, is_fault: bool, **details: Any
    ) -> None:
        if (message, is_fault) in self._reported and not details.pop("repeats", False):
            return
        self._reported.add((message, is_fault))
        frames = details.get("frames") or user_frames()
        parameters = details.get("parameters", [])[:MAX_PARAMETERS_STORED]
        mistake = Mistake(check=check, advice=advice, parameters=parameters)
        finding = Finding("training_loop", message, mistake, is_fault=is_fault, frames=frames)
        for state in self._due():
            if state.rule and check in state.rule.checks:
                self._rules.report(state, finding)

    def _store_batches(self, details: dict[str, object]) -> None:
        if any(state.rule and "same_batch" in state.rule.checks for state in self._due()):
            message = "checksums of the first batches"
            self._recorder.event("batches", message, details=details)

    def _add_param_group(
        self, add: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        result = add(optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling():
            with self._guard:
                self._loop.made_at[optimizer] = next(self._time), user_frames()
        return result

    def _child_added(self, _parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        if not torch.compiler.is_compiling() and child is not None:
            self._changed(child)

    def _weight_added(self, module: nn.Module, _name: str, _weight: object) -> None:
        if not torch.compiler.is_compiling():
            self._loop.made_in_calls += self.is_in_model()
            self._changed(module)

    def _changed(self, module: nn.Module) -> None:
        if self._loop.made_at and len(self._loop.changed_at) < MAX_CHANGES:
            self._loop.changed_at[id(module)] = next(self._time)

"""Follows optimizers: their steps end ours, and their learning rates are noted."""

import gc
import weakref
from collections import Counter
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from debug_agent.adapters.core.notes import store_note
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.torch.parameters import Parameters, held_by
from debug_agent.adapters.torch.scalers import Scalers


class Optimizers:
    def __init__(self, runtime: Runtime, parameters: Parameters) -> None:
        self._runtime = runtime
        self._parameters = parameters
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """In the order of their first steps."""
        self._depth: Counter[int] = Counter()  # `super().step()` runs the hooks again
        self._scalers = Scalers(runtime)
        self._handles = [
            register_optimizer_step_pre_hook(self._before),
            register_optimizer_step_post_hook(self._after),
        ]

    def living(self) -> list[Optimizer]:
        return list(self._known)

    def search(self, model: nn.Module) -> None:
        """Looks for the model's optimizer before it first steps.

        Under gradient accumulation, that is the only way to know that the model's second call is
        not a second step. PyTorch keeps no list of optimizers; the search takes about 50 ms.
        """
        trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
        if not trained or any(trained & held_by(known) for known in self.living()):
            return
        objects = gc.get_objects()
        classes = {cls for cls in set(map(type, objects)) if issubclass(cls, Optimizer)}
        for found in [o for o in objects if type(o) in classes] if classes else ():
            if "param_groups" in vars(found) and trained & held_by(found):
                self._known.add(found)
                self._runtime.clock.expect("optimizer")

    def forget_interrupted_steps(self) -> None:
        self._depth.clear()

    def close(self) -> None:
        self._scalers.close()
        for handle in self._handles:
            handle.remove()

    def _index(self, optimizer: Optimizer) -> int:
        if optimizer not in self._numbers:
            self._known.add(optimizer)
            self._numbers[optimizer] = max(self._numbers.values(), default=-1) + 1
        return self._numbers[optimizer]

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_compiling():
            return
        with self._runtime.guard:
            self._depth[id(optimizer)] += 1
            if self._depth[id(optimizer)] > 1:
                return
            index = self._index(optimizer)
            self._runtime.begin_step()
            self._scalers.optimizer_called(optimizer)
            for number, group in enumerate(optimizer.param_groups):
                key = f"lr.{index}.{number}" if index else f"lr.{number}" if number else "lr"
                store_note(self._runtime, key, group.get("lr"))
            if not _has_closure(args, kwargs):
                self._parameters.gradients(optimizer)

    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_compiling():
            return
        with self._runtime.guard:
            self._depth[id(optimizer)] -= 1
            if self._depth[id(optimizer)] > 0:
                return
            del self._depth[id(optimizer)]
            if _has_closure(args, kwargs):  # the backward pass ran inside the step
                self._parameters.gradients(optimizer)
            self._parameters.updated(optimizer)
            self._runtime.signal("optimizer", optimizer)


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(callable(argument) for argument in (*args[1:], kwargs.get("closure")))

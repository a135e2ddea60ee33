"""Notices each outermost module call: that is where models are found and steps begin.

One global pre-hook does it. Since any global hook slows every module call, it takes itself off for
the duration of the call that it has noticed.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.hooks import Hook
from debug_agent.adapters.torch.models import Member, Models
from debug_agent.adapters.torch.ops import LIBRARY


class Outermost:
    def __init__(
        self, runtime: Runtime, models: Models, first_run: Callable[[nn.Module], None]
    ) -> None:
        self._runtime = runtime
        self._models = models
        self._first_run = first_run
        self._leaving: Hook | None = None
        self._inside = False
        self._surveying = False
        if not compat.global_pre_hooks:
            # Ours is meant to fire for the wrapper as well.
            warnings.filterwarnings(
                "ignore", r"Using `torch.compile\(module\)` when there are global"
            )
        self._hook = self._called
        self._handle = nn.modules.module.register_module_forward_pre_hook(self._hook)

    def rearm(self) -> None:
        """Also repairs the state after a KeyboardInterrupt, for which no hook runs."""
        self._inside = self._surveying = False
        if not self._runtime.closed:
            compat.global_pre_hooks[self._handle.id] = self._hook

    def traced_call(self, member: Member) -> None:
        """For a module that is the outermost one in a compiled graph, where no hook runs."""
        module = member.module()
        if module is not None and not self._inside and not compat.in_backward():
            self._announce(member, module)

    def close(self) -> None:
        self._handle.remove()
        self._remove_leaving()

    def _called(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if is_compiling():
            return
        with self._runtime.guard:
            if self._inside:
                self._locate(self._models.members.get(id(module)))
            elif not compat.in_backward() and not compat.is_jit_tracing():
                self._enter(module, args)

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        runtime, models, inner = self._runtime, self._models, compat.unwrap(module)
        known = models.members.get(id(inner))
        hooked = known and known.tap.before_hook
        models.refresh()
        if id(inner) not in models.members:
            if not runtime.discovers or compat.is_compilers_own(inner):
                return
            runtime.wake()
            if runtime.closed:
                return
            models.discover(inner)
        member = models.members[id(inner)]
        first = self._announce(member, inner)
        if runtime.closed or not hasattr(module.register_forward_hook, "__self__"):
            return
        self._locate(member)
        self._remove_leaving()
        self._leaving = Hook(module, self._left, before=False)
        self._inside, self._surveying = True, first
        if not first:  # the first call keeps the hook, to learn the line that calls each module
            compat.global_pre_hooks.pop(self._handle.id, None)
        if module is inner and member.tap.before_hook not in (None, hooked):
            # PyTorch listed this call's pre-hooks before that one was added.
            member.tap.before(module, args, compat.kwargs_of_running_call())

    def _announce(self, member: Member, module: nn.Module) -> bool:
        """Tells the runtime of an outermost call. Returns whether it is the model's first."""
        model, root = member.model, member.model.root()
        first = not model.has_run
        model.has_run = True
        if first and model.counts_steps and root is not None:
            self._first_run(root)
        if model.counts_steps and (
            member.parent is None or next(module.parameters(), None) is not None
        ):
            self._runtime.model_called(module, member.tap.site.name)
        else:
            self._runtime.begin_step()
        return first

    def _left(self, *_: Any) -> None:
        if is_compiling():
            return
        with self._runtime.guard:
            if self._surveying:
                self._runtime.list_sites()
            self.rearm()
            if sys.exception() is None:  # else PyTorch is iterating over the hooks themselves
                self._remove_leaving()

    def _remove_leaving(self) -> None:
        leaving, self._leaving = self._leaving, None
        if leaving is not None:
            leaving.remove()

    @staticmethod
    def _locate(member: Member | None) -> None:
        if member is not None and not member.located:
            member.located = True
            member.tap.site.source = LIBRARY.user_line() or member.tap.site.source

"""Notices each outermost module call: that is where models are found and steps begin.

One global pre-hook does it. Any global hook slows every module call, so in a program whose models
all run on one thread, the hook takes itself off for the duration of the call that it has noticed.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn
from torch.compiler import is_compiling

from debug_agent.adapters.sdk import Guard, Recorder, Steps
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.modules.hooks import Hook
from debug_agent.adapters.torch.modules.models import Member, Models
from debug_agent.adapters.torch.modules.ops import LIBRARY


class Listener(Protocol):
    def model_announced(self, member: Member, module: nn.Module) -> None: ...

    def model_entered(self, member: Member, module: nn.Module, args: tuple[Any, ...]) -> None: ...

    def model_left(self, member: Member, output: object) -> None: ...


class Outermost:
    def __init__(
        self,
        guard: Guard,
        steps: Steps,
        recorder: Recorder,
        models: Models,
        first_run: Callable[[nn.Module], None],
        listener: Listener,
    ) -> None:
        self._listener = listener
        self._guard = guard
        self._steps = steps
        self._recorder = recorder
        self._models = models
        self._first_run = first_run
        self._running: dict[int, tuple[int, bool]] = {}
        """By thread: the id of its outermost module, and whether it is that model's first call."""
        self._leaving: dict[int, Hook] = {}
        """By a module's id, the hook that tells when its call ends."""
        self._has_seen_threads = False
        self._hook = self._called
        self._handle = nn.modules.module.register_module_forward_pre_hook(self._hook)

    def is_running(self) -> bool:
        """Whether this thread is inside a model."""
        return threading.get_ident() in self._running

    def rearm(self) -> None:
        """Also repairs the state after a KeyboardInterrupt, for which no hook runs."""
        self._running.pop(threading.get_ident(), None)
        if not self._steps.closed:
            compat.global_pre_hooks[self._handle.id] = self._hook

    def traced_call(self, member: Member) -> None:
        """For a module that is the outermost one in a compiled graph, where no hook runs."""
        module, inside = member.module(), threading.get_ident() in self._running
        if module is not None and not inside and not compat.in_backward():
            self._announce(member, module)

    def close(self) -> None:
        self._handle.remove()
        self._running.clear()
        self._remove_unused_hooks()

    def _called(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if is_compiling() or compat.is_fx_tracing():
            return
        with self._guard:
            if threading.get_ident() in self._running:
                self._locate(self._models.members.get(id(module)))
            elif not compat.in_backward() and not compat.is_jit_tracing():
                with self._steps.lock:
                    self._enter(module, args)

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        models, inner = self._models, compat.unwrap(module)
        known = models.members.get(id(inner))
        hooked = known and known.hooks.before_hook
        models.refresh()
        if id(inner) not in models.members:
            if not models.discovers or compat.is_compilers_own(inner):
                return
            self._steps.wake()
            if self._steps.closed:
                return
            models.discover(inner)
        member = models.members[id(inner)]
        models.learn_replicas(member, module)
        first = self._announce(member, inner)
        if self._steps.closed or isinstance(module, compat.ScriptModule):  # it takes no hooks
            return
        self._locate(member)
        self._remove_unused_hooks()
        if id(module) not in self._leaving:
            self._leaving[id(module)] = Hook(module, self._left, before=False)
        self._running[threading.get_ident()] = id(module), first
        # The first call keeps the hook, to learn the line that calls each module.
        if not self._other_threads_may_run_models() and not first:
            compat.global_pre_hooks.pop(self._handle.id, None)
        self._listener.model_entered(member, module, args)
        if module is inner and member.hooks.before_hook not in (None, hooked):
            # PyTorch listed this call's pre-hooks before that one was added.
            member.hooks.before(module, args, compat.kwargs_of_running_call())

    def _other_threads_may_run_models(self) -> bool:
        """Daemon threads are mostly libraries' own, so they count once one has run a model."""
        main = threading.main_thread()
        self._has_seen_threads |= threading.current_thread() is not main
        others = (thread for thread in threading.enumerate() if thread is not main)
        return self._has_seen_threads or not all(thread.daemon for thread in others)

    def _announce(self, member: Member, module: nn.Module) -> bool:
        """Reports an outermost call to the step clock. Returns whether it is the model's first."""
        model, root, name = member.model, member.model.root(), member.hooks.site.name
        first, model.has_run = not model.has_run, True
        if first and model.counts_steps and root is not None:
            self._first_run(root)
        if model.counts_steps and (
            member.parent is None or next(module.parameters(), None) is not None
        ):
            self._steps.model_called(module, name)
        else:
            self._steps.begin(name)
        self._listener.model_announced(member, module)
        return first

    def _left(self, module: nn.Module, _args: Any = (), output: object = None) -> None:
        if is_compiling() or compat.is_fx_tracing():
            return
        with self._guard, self._steps.lock:
            outermost, first = self._running.get(threading.get_ident(), (id(module), False))
            if outermost != id(module):  # the hook is there for another thread's call
                return
            if first:
                self._recorder.list_sites()
            self.rearm()
            if sys.exception() is None:  # else PyTorch is iterating over the hooks themselves
                self._remove_unused_hooks()
            if member := self._models.members.get(id(compat.unwrap(module))):
                self._listener.model_left(member, output)

    def _remove_unused_hooks(self) -> None:
        for key in self._leaving.keys() - {module for module, _ in self._running.values()}:
            self._leaving.pop(key).remove()

    @staticmethod
    def _locate(member: Member | None) -> None:
        if member is not None and not member.located:
            member.located = True
            member.hooks.site.source = LIBRARY.user_line() or member.hooks.site.source

"""The hooks on one module. They exist only while a probe may fire there."""

import sys
import threading
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from debug_agent.adapters.core.probes import Watch
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.hooks import Hook
from debug_agent.adapters.torch.ops import Enclosure, Ops
from debug_agent.adapters.torch.visits import Range, Visits


@dataclass(slots=True)
class _Call:
    watch: Watch | None
    phase: str = ""
    call: int = 0
    range: Range | None = None
    enclosure: Enclosure | None = None


class Tap:
    def __init__(self, site: Site, runtime: Runtime, visits: Visits, ops: Ops) -> None:
        self.site = site
        self.before_hook: Hook | None = None
        self._after_hook: Hook | None = None
        self._runtime = runtime
        self._visits = visits
        self._ops = ops
        self._calls: dict[int, list[_Call]] = {}  # by thread: DataParallel's replicas share hooks

    def fit(self, module: nn.Module, tracks_ops: bool) -> None:
        """Adds or removes hooks to fit what stands at the site."""
        watch = self.site.standing
        orders = {} if watch is None else watch.orders
        before = tracks_ops or "input" in orders or bool(watch and (watch.trace or watch.name))
        after = before or "output" in orders or "grad" in orders
        if (before, after) == (self.before_hook is not None, self._after_hook is not None):
            return
        self.remove()
        if before:
            self.before_hook = Hook(module, self.before, before=True)
        if after:
            self._after_hook = Hook(module, self._after, before=False)

    def remove(self) -> None:
        for hook in (self.before_hook, self._after_hook):
            if hook is not None:
                hook.remove()
        self.before_hook = self._after_hook = None
        self._calls.clear()

    def before(self, _module: nn.Module, args: Any, kwargs: dict[str, Any] | None = None) -> None:
        # A hook that was removed as its module's call began still runs once, without `kwargs`.
        if is_compiling() or kwargs is None or compat.is_jit_tracing():
            return
        with self._runtime.guard:
            site = self.site
            call = _Call(watch := site.watch)
            self._calls.setdefault(threading.get_ident(), []).append(call)
            if watch is not None:
                call.phase, call.call = self._visits.number(site)
                self._visits.inputs(site, watch, call.phase, call.call, args, kwargs)
                if watch.trace or watch.name:
                    call.range = Range(self._runtime, site, watch, call.phase)
            call.enclosure = self._ops.push(site)

    def _after(self, _module: nn.Module, _args: Any, *kwargs_and_output: Any) -> None:
        if is_compiling():
            return
        site, output = self.site, kwargs_and_output[-1]
        if (site.watch is None and self.before_hook is None) or compat.is_jit_tracing():
            return
        with self._runtime.guard:
            if self._calls and (calls := self._calls.get(threading.get_ident())):
                call = calls.pop()
                if call.enclosure is not None:
                    self._ops.pop(call.enclosure)
                if call.range is not None:
                    call.range.close()
                if call.watch is not None:
                    self._visits.outputs(site, call.watch, call.phase, call.call, output)
            elif site.watch is not None and (output is not None or sys.exception() is None):
                self._visits.outputs(site, site.watch, *self._visits.number(site), output)

"""Op sites. A dispatch mode is on only inside a module or scope that an op probe covers."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from debug_agent.adapters.core.frames import Library
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.core.trees import leaves
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.visits import Range, Visits

LIBRARY = Library(torch)


class Enclosure:
    """One running module or scope, with the ops that it has run so far."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.ordinals: Counter[str] = Counter()
        self.mode: _Mode | None = None


class Ops(threading.local):
    """Like dispatch modes themselves, its state is per thread."""

    def __init__(self, runtime: Runtime, visits: Visits) -> None:
        self._runtime = runtime
        self._visits = visits
        self._stack: list[Enclosure] = []
        self._unhooked: list[tuple[Any, ...]] = []

    def push(self, site: Site) -> Enclosure | None:
        if not (self._stack or site.watch_ops):
            return None
        enclosure = Enclosure(site)
        if not self._stack:
            enclosure.mode = _Mode(self.dispatch)
            enclosure.mode.__enter__()  # type: ignore[no-untyped-call]
        self._stack.append(enclosure)
        return enclosure

    def pop(self, enclosure: Enclosure | None = None) -> None:
        """Leaves `enclosure`, and any inside it that an interrupt left open; by default, all."""
        while self._stack and (enclosure is None or enclosure in self._stack):
            if (mode := self._stack.pop().mode) is not None:
                mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self._hook_gradients()

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        visit = opened = None
        with self._runtime.guard:
            self._hook_gradients()
            site = self._site(op)
            if site is not None and (watch := site.watch) is not None:
                phase, call = self._visits.number(site)
                visit = site, watch, phase, call
                self._visits.inputs(*visit, args, kwargs)
                if watch.trace or watch.name:
                    opened = Range(self._runtime, site, watch, phase)
        try:
            result = op(*args, **kwargs)
        finally:
            if opened is not None:
                with self._runtime.guard:
                    opened.close()
        if visit is not None:
            with self._runtime.guard:
                site, watch, _, call = visit
                with torch.no_grad():
                    self._visits.outputs(*visit, result)
                if "grad" in watch.orders and torch.is_grad_enabled():
                    self._unhooked += [(site, watch, p, call, t) for p, t in leaves(result, Tensor)]
        return result

    def _site(self, op: Any) -> Site | None:
        if not self._stack or not self._stack[-1].site.watch_ops:
            return None
        enclosure, name = self._stack[-1], compat.op_name(op)
        if name.startswith(("profiler.", "prim.", "debug_agent.")) or name == "aten.detach":
            return None  # bookkeeping, which comes and goes with the grad mode and the profiler
        ordinal = enclosure.ordinals[name]
        enclosure.ordinals[name] += 1
        source = LIBRARY.user_line()
        return self._runtime.sites.declare_op(enclosure.site, "torch", name, ordinal, source)

    def _hook_gradients(self) -> None:
        """Modes run below autograd, so a result only has its node once its op has returned."""
        unhooked, self._unhooked = self._unhooked, []
        if unhooked:
            with torch.enable_grad():
                for pending in unhooked:
                    self._visits.gradient(*pending)


class _Mode(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dispatch: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dispatch = dispatch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would fall back to eager for as long as this mode is on."""
        return True

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not hasattr(func, "overloadpacket"):  # a higher-order operator
            return func(*args, **(kwargs or {}))
        return self._dispatch(func, args, kwargs or {})

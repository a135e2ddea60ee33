"""Follows Dynamo as it compiles a frame: module calls, graph breaks, and the backend."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from torch import fx

from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.torch.compiled import backends, calls, compat, xla
from debug_agent.adapters.torch.compiled.arming import Arming
from debug_agent.adapters.torch.compiled.explain import Compilation
from debug_agent.adapters.torch.compiled.patches import Patches
from debug_agent.adapters.torch.compiled.support import OURS
from debug_agent.adapters.torch.compiled.tracing import Trace
from debug_agent.adapters.torch.graphs.listing import graph_hash
from debug_agent.adapters.torch.graphs.record import store_listings
from debug_agent.adapters.torch.hooks import Hiding, has_only_ours
from debug_agent.adapters.torch.models import Models

__all__ = ["Compiler", "calls"]  # the API finds `calls` among the loaded modules

_PACKAGE = "debug_agent.adapters."

Original = Callable[..., Any]


@dataclass
class _Frame:
    explanation: Compilation | None = None
    traces: dict[int, Trace] = field(default_factory=dict)
    """By the id of their graph: Dynamo starts over once it has found where it must break."""


class Compiler:
    """Dynamo compiles under a lock, so one thread is in here at a time."""

    def __init__(self, runtime: Runtime, models: Models, arming: Arming, hiding: Hiding) -> None:
        self._runtime = runtime
        self._models = models
        self._arming = arming
        self._hiding = hiding
        self._frames: list[_Frame] = []
        self._told: set[tuple[str, ...]] = set()

    def install(self, patches: Patches) -> None:
        for code in _our_code():
            compat.never_compile(code)
        patches.wrap(*compat.COMPILE_FRAME, self._compile_frame)
        patches.wrap(*compat.CALL_MODULE, self._call_module)
        patches.wrap(*compat.LOG_GRAPH_BREAK, self._log_graph_break)
        patches.wrap(*compat.END_GRAPH, self._end_graph)
        patches.wrap(*compat.CALL_BACKEND, self._call_backend)

    def trace(self, output: compat.Output) -> Trace | None:
        """None for a graph that must stay free of our ops."""
        if not self._frames:
            return None
        traces = self._frames[-1].traces
        if id(output) not in traces and not compat.leaves_the_process(output):
            traces[id(output)] = Trace(output, self._arming, self._runtime.guard.report)
        return traces.get(id(output))

    def _compile_frame(self, original: Original, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        runtime, frame, result = self._runtime, _Frame(), None
        with runtime.guard:
            with self._hiding.paused():
                runtime.wake()
                self._models.refresh()
            self._hiding.hide(on_modules=compat.ignores_new_hooks())
            ours = self._arming.recompiled.pop(code, None)
            if runtime.explainer.wants("compilation"):
                frame.explanation = Compilation(runtime, code, ours, self._told)
        self._frames.append(frame)
        handled = sys.exception()
        try:
            result = original(code, *args, **kwargs)
            return result
        finally:
            error = None if sys.exception() is handled else sys.exception()
            self._frames.pop()
            with runtime.guard:
                self._hiding.show()
                compiled = result is not None and compat.remember(result)
                if frame.explanation is not None:
                    frame.explanation.finish(compiled, error)

    def _call_module(
        self, original: Original, variable: Any, translator: Any, args: Any, kwargs: Any
    ) -> Any:
        trace = place = None
        with self._runtime.guard:
            if (trace := self.trace(translator.output)) is not None:
                place = trace.enter_module(
                    translator, variable, {**dict(enumerate(args)), **kwargs}
                )
        if trace is None or place is None:
            return original(variable, translator, args, kwargs)
        trace.depth += 1
        try:
            result = original(variable, translator, args, kwargs)
        finally:
            trace.depth -= 1
        with self._runtime.guard:
            trace.leave_module(place, result)
        return result

    def _log_graph_break(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._frames and (explanation := self._frames[-1].explanation) is not None:
            with self._runtime.guard:
                explanation.broke(*compat.graph_break_of(*args, **kwargs))
        return original(*args, **kwargs)

    def _end_graph(self, original: Original, output: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(output, *args, **kwargs)
        with self._runtime.guard:
            if self._hiding.hides_global_hook and not compat.leaves_the_process(output):
                compat.relax_global_hook_guard(output, has_only_ours)
        return result

    def _call_backend(
        self, original: Original, output: Any, module: fx.GraphModule, *args: Any, **kwargs: Any
    ) -> Any:
        runtime, backend, trace = (
            self._runtime,
            partial(original, output, module, *args, **kwargs),
            None,
        )
        with runtime.guard:
            if self._frames and not compat.leaves_the_process(output):
                trace = self._frames[-1].traces.pop(id(output), None)
                if trace is not None and trace.on_xla:
                    xla.install()
                store_listings(runtime, module)
                if (explanation := self._frames[-1].explanation) is not None:
                    explanation.graph = graph_hash(module)
        if trace is None:
            return backend()
        return backends.compile_marked(trace, module, backend, runtime.guard.report)


def _our_code() -> Iterator[CodeType]:
    """Under the stance `fail_on_recompile`, a hook that Dynamo has not met yet is an error."""
    pending: list[object] = [
        value
        for name, module in list(sys.modules.items())
        if name.startswith(_PACKAGE)
        for value in list(vars(module).values())
        if isinstance(value, type | FunctionType) and value.__module__ == name
    ]
    while pending:
        value = pending.pop()
        if isinstance(value, type):
            pending += [member for member in vars(value).values() if type(member) is FunctionType]
        elif isinstance(value, FunctionType):
            pending.append(value.__code__)
        elif isinstance(value, CodeType) and OURS.holds(value.co_filename):
            pending += value.co_consts
            yield value

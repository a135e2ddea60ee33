"""Follows Dynamo as it compiles a frame: module calls, graph breaks, and the backend."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from debug_agent.adapters.sdk import Explainer, Guard, Patches, Recorder, Steps, is_ours
from debug_agent.adapters.torch.compat import global_pre_hooks
from debug_agent.adapters.torch.compiled import backends, calls, compat, xla
from debug_agent.adapters.torch.compiled.arming import Arming
from debug_agent.adapters.torch.compiled.explain import Compilation
from debug_agent.adapters.torch.compiled.tracing import GraphTrace
from debug_agent.adapters.torch.graphs.listing import graph_hash
from debug_agent.adapters.torch.graphs.record import store_listings
from debug_agent.adapters.torch.modules.hooks import HookHider, has_only_ours, has_user_hooks
from debug_agent.adapters.torch.modules.models import Models

__all__ = ["Compiler", "calls"]  # the API finds `calls` among the loaded modules

_PACKAGE = "debug_agent.adapters."


Original = Callable[..., Any]


@dataclass
class _Frame:
    explanation: Compilation | None = None
    traces: dict[int, GraphTrace] = field(default_factory=dict)
    """By the id of the output graph, since Dynamo restarts tracing after finding a graph break."""


class Compiler:
    """Dynamo compiles under a lock, so one thread is in here at a time."""

    def __init__(
        self,
        guard: Guard,
        steps: Steps,
        recorder: Recorder,
        explainer: Explainer,
        models: Models,
        arming: Arming,
        hider: HookHider,
    ) -> None:
        self._guard = guard
        self._steps = steps
        self._recorder = recorder
        self._explainer = explainer
        self._models = models
        self._arming = arming
        self._hider = hider
        self._frames: list[_Frame] = []
        self._reported: set[tuple[str, ...]] = set()

    def install(self, patches: Patches) -> None:
        compat.check()
        for code in _our_code():
            compat.never_compile(code)
        patches.wrap(*compat.COMPILE_FRAME, self._compile_frame)
        patches.wrap(*compat.CALL_MODULE, self._call_module)
        patches.wrap(*compat.HAS_HOOKS, self._has_hooks)
        patches.wrap(*compat.LOG_GRAPH_BREAK, self._log_graph_break)
        patches.wrap(*compat.END_GRAPH, self._end_graph)
        patches.wrap(*compat.CALL_BACKEND, self._call_backend)

    def trace(self, output: compat.Output) -> GraphTrace | None:
        """None for a graph that must stay free of our ops."""
        if not self._frames:
            return None
        traces = self._frames[-1].traces
        if id(output) not in traces and not compat.leaves_the_process(output):
            traces[id(output)] = GraphTrace(output, self._arming, self._guard.report)
        return traces.get(id(output))

    def _compile_frame(self, original: Original, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        frame, result = _Frame(), None
        with self._guard:
            with self._hider.paused():
                self._steps.wake()
                self._models.refresh()
                if compat.has_compiled_autograd():  # it would compile an audit's gradient hooks
                    self._steps.stop_audits()
            self._hider.hide(on_modules=compat.ignores_new_hooks())
            reason = self._arming.recompiled.pop(code, None)
            if self._explainer.wants("compilation"):
                frame.explanation = Compilation(self._explainer, code, reason, self._reported)
        self._frames.append(frame)
        handled = sys.exception()
        try:
            result = original(code, *args, **kwargs)
            return result
        finally:
            error = None if sys.exception() is handled else sys.exception()
            self._frames.pop()
            with self._guard:
                self._hider.show()
                compiled = result is not None and compat.remember(result)
                if frame.explanation is not None:
                    frame.explanation.finish(compiled, error)

    def _call_module(
        self, original: Original, variable: Any, translator: Any, args: Any, kwargs: Any
    ) -> Any:
        trace = traced = None
        with self._guard:
            if (trace := self.trace(translator.output)) is not None:
                traced = trace.enter_module(
                    translator, variable, {**dict(enumerate(args)), **kwargs}
                )
        if trace is None or traced is None:
            return original(variable, translator, args, kwargs)
        trace.depth += 1
        try:
            result = original(variable, translator, args, kwargs)
        finally:
            trace.depth -= 1
        with self._guard:
            trace.leave_module(traced, result)
        return result

    def _has_hooks(self, original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
        """After a graph break, Dynamo compiles a torch.nn module only if it has forward hooks."""
        with self._guard:
            if kwargs == {"check_forward_hooks": True} and not has_user_hooks(module):
                return False
        return original(module, *args, **kwargs)

    def _log_graph_break(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._frames and (explanation := self._frames[-1].explanation) is not None:
            with self._guard:
                explanation.add_break(*compat.graph_break_of(*args, **kwargs))
        return original(*args, **kwargs)

    def _end_graph(self, original: Original, output: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(output, *args, **kwargs)
        with self._guard:
            if self._hider.hides_global_hook and not compat.leaves_the_process(output):
                holds = partial(has_only_ours, global_pre_hooks)
                compat.relax_global_hook_guard(output, holds, self._guard)
        return result

    def _call_backend(self, original: Original, output: Any, *args: Any, **kwargs: Any) -> Any:
        backend, trace, module = partial(original, output, *args, **kwargs), None, None
        with self._guard:
            if self._frames and not compat.leaves_the_process(output):
                module = compat.graph_given(*args, **kwargs)
                trace = self._frames[-1].traces.pop(id(output), None)
                if trace is not None and trace.on_xla:
                    xla.install()
                store_listings(self._steps, self._recorder, module)
                if (explanation := self._frames[-1].explanation) is not None:
                    explanation.graph = graph_hash(module)
        if trace is None or module is None:
            return backend()
        return backends.compile_marked(trace, module, backend, self._guard.report)


def _our_code() -> Iterator[CodeType]:
    """All of our code objects: under `fail_on_recompile`, a hook new to Dynamo would raise."""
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
        elif isinstance(value, CodeType) and is_ours(value.co_filename):
            pending += value.co_consts
            yield value

"""Each thread's stack of running calls, with their spans (`trace`) and profiler ranges (`name`).

A module, scope or op is on the stack only if a probe needs to know when its call ends.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat


@dataclass(eq=False, slots=True)
class OpenCall:
    site: sdk.Site
    span: sdk.Span | None = None
    range: AbstractContextManager[None] | None = None
    function_modes: int = 0
    """How many function modes are on just inside its range."""
    may_span_steps: bool = False
    op_counts: Counter[str] | None = None
    """How often each op has run directly inside it. None unless its ops are watched."""
    logits: sdk.TensorRequest | None = None


class OpenCalls(threading.local):
    def __init__(
        self,
        recorder: sdk.Recorder,
        frameworks: sdk.Frameworks,
        start_timer: Callable[[sdk.Site], sdk.Timer | None],
    ) -> None:
        self.stack: list[OpenCall] = []
        self._recorder = recorder
        self._frameworks = frameworks
        self._start_timer = start_timer

    def open(
        self, site: sdk.Site, request: sdk.SiteRequest | None = None, phase: str = ""
    ) -> OpenCall:
        self.stack.append(call := OpenCall(site))
        if request and request.name:
            (block := self.named(site, request.name)).__enter__()
            call.function_modes, call.range = compat.count_function_modes(), block
        if request and request.trace:
            timer = self._start_timer(site)
            call.span = sdk.Span(self._recorder, request.trace, site, phase, timer)
        return call

    def innermost(self, site: sdk.Site | None) -> OpenCall | None:
        for call in reversed(self.stack):
            if call.site is site:
                return call
        return None

    def close(self, call: OpenCall) -> None:
        """Also closes the calls inside it that an interrupt has left open. Those get no span."""
        if call.span is not None:
            call.span.close()
        while call in self.stack:
            self._pop()

    @sdk.contextmanager
    def named(self, site: sdk.Site, probes: sdk.Probes) -> Iterator[None]:
        self._recorder.count(probes)
        with compat.unobserved():
            (profiled := torch.profiler.record_function(site.name)).__enter__()
        try:
            with sdk.nested(each.name(site) for each in list(self._frameworks.adapters.values())):
                yield
        finally:
            with compat.unobserved():
                profiled.__exit__(None, None, None)

    def end_step(self) -> None:
        """Closes the calls that an interrupt has left open: no hook runs after Ctrl-C."""
        if not self.stack or compat.is_in_module_call():
            return
        while self.stack and not (call := self.stack[-1]).may_span_steps:
            if call.range is not None and compat.count_function_modes() != call.function_modes:
                return  # the program has put a mode of its own on top of ours
            self._pop()

    def _pop(self) -> None:
        """The call leaves the stack last, so that an interrupted `_pop` is repeated."""
        if (block := self.stack[-1].range) is not None:
            block.__exit__(None, None, None)
        del self.stack[-1]

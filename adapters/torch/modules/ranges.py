"""The actions `trace` and `name`: a span and a profiler range around a visit."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack

import torch

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat


class _Thread(threading.local):
    def __init__(self) -> None:
        self.unclosed: dict[AbstractContextManager[None], int] = {}
        """Each open range, with the number of function modes that are on inside it."""


class Ranges:
    def __init__(self, recorder: sdk.Recorder, frameworks: sdk.Frameworks) -> None:
        self.start_timer: Callable[[sdk.Site], sdk.Timer | None] = lambda site: None
        self._recorder = recorder
        self._frameworks = frameworks
        self._thread = _Thread()

    def open(self, site: sdk.Site, request: sdk.SiteRequest, phase: str) -> ExitStack:
        """Closing the result ends the span and the range."""
        recorder, opened = self._recorder, ExitStack()
        if request.name:
            opened.enter_context(block := self.named(site, request.name))
            opened.callback(self._thread.unclosed.pop, block, None)
            self._thread.unclosed[block] = compat.count_function_modes()
        if traced := request.trace:
            opened.callback(sdk.Span(recorder, traced, site, phase, self.start_timer(site)).close)
        return opened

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
        """Ends ranges that an interrupt left open, unless a mode of the program's is on top."""
        unclosed = self._thread.unclosed
        if unclosed and not compat.is_in_module_call():
            for block, modes in reversed(list(unclosed.items())):
                if compat.count_function_modes() == modes:
                    block.__exit__(None, None, None)
                    del unclosed[block]

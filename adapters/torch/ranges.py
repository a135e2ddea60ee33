"""The actions `trace` and `name`: a span and a profiler range around a visit."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat


class Ranges:
    def __init__(self, recorder: sdk.Recorder, frameworks: sdk.Frameworks) -> None:
        self.start_timer: Callable[[sdk.Site], sdk.Timer | None] = lambda site: None
        self._recorder = recorder
        self._frameworks = frameworks

    def open(self, site: sdk.Site, request: sdk.SiteRequest, phase: str) -> ExitStack:
        """Closing the result ends the span and the range."""
        recorder, opened = self._recorder, ExitStack()
        if request.name:
            recorder.count(request.name)
            with compat.unobserved():
                (named := ExitStack()).enter_context(torch.profiler.record_function(site.name))
            opened.callback(compat.unobserved()(named.close))
            for adapter in self._frameworks.adapters.values():
                if (context := adapter.name(site)) is not None:
                    named.enter_context(context)
        if traced := request.trace:
            opened.callback(sdk.Span(recorder, traced, site, phase, self.start_timer(site)).close)
        return opened

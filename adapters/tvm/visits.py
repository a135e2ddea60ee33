"""Records the tensors and the span of one call of a site: module, binding, kernel or `inspect`."""

import time
from typing import Any

from debug_agent.adapters.sdk import Cause, Site, SiteRequest, TensorKey, explain_skip
from debug_agent.adapters.tvm.measure import Measurer, Tensors


class OpenVisit:
    """A call of a site in progress. The constructor records the inputs, and `end` the outputs."""

    def __init__(self, measurer: Measurer, site: Site, asked: SiteRequest, inputs: Tensors) -> None:
        self._measurer, self._recorder = measurer, measurer.recorder
        self._site, self._asked = site, asked
        self.call = self._recorder.open_readings().ref.next_call(site.name)
        explain_skip(asked.name, "the action `name` does nothing in TVM; use `trace`")
        self._causes: list[Cause] = []
        if (request := asked.tensors.get("input")) is not None:
            for path, tensor in inputs:
                measurer.record(request, site, "input", path, self.call, tensor)
                if request.hold_bytes:
                    key = TensorKey(site.name, "input", path, "forward", *measurer.describe(tensor))
                    self._causes.append(Cause(self._recorder.stamp(), key, self.call, tensor))
        if asked.trace:
            self._note_device(inputs)
            self._start, self._began = self._recorder.stamp(), time.perf_counter_ns()

    def end(self, outputs: Tensors, extras: tuple[Any, ...] = ()) -> None:
        if traced := self._asked.trace:
            duration = time.perf_counter_ns() - self._began
            self._note_device(outputs)
            self._recorder.span(traced, self._site, "forward", self._start, duration)
        if (request := self._asked.tensors.get("output")) is None:
            return
        # An input that was written in place no longer shows what went in.
        causes = [c for c in self._causes if not any(c.tensor.same_as(t) for _, t in outputs)]
        for path, tensor in outputs:
            self._measurer.record(
                request, self._site, "output", path, self.call, tensor, extras, causes
            )

    def _note_device(self, tensors: Tensors) -> None:
        """A span does not wait for the device, and TVM has no events that could be read later."""
        if any(self._measurer.is_on_device(tensor) for _, tensor in tensors):
            self._measurer.has_timed_a_dispatch = True

"""One visit to a site, be it a module, a binding, a kernel or `inspect`: its tensors and span."""

import time
from typing import Any

from debug_agent.adapters.core.probes import Watch
from debug_agent.adapters.core.recorder import Shot
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.tvm.measure import Measurer, Tensors, is_on_host


class OpenVisit:
    """It begins when it is made."""

    def __init__(
        self, runtime: Runtime, measurer: Measurer, site: Site, watch: Watch, inputs: Tensors
    ) -> None:
        self.call = runtime.clock.moment.next_call(site.name)
        self._recorder, self._measurer = runtime.recorder, measurer
        self._site, self._watch = site, watch
        for state in watch.name:
            state.trouble = "the action `name` does nothing in TVM; use `trace`"
        self._causes: list[tuple[Shot, Any]] = []
        if (order := watch.orders.get("input")) is not None:
            for path, tensor in inputs:
                shot = measurer.tensor(order, site, "input", path, self.call, tensor)
                self._causes += [(shot, tensor)] if order.hold_bytes else []
        if watch.trace:
            _wait_for(inputs)
            self._start, self._began = self._recorder.stamp(), time.perf_counter_ns()

    def end(self, outputs: Tensors, extras: tuple[Any, ...] = ()) -> None:
        if traced := self._watch.trace:
            _wait_for(outputs)
            duration = time.perf_counter_ns() - self._began
            self._recorder.span(traced, self._site, "forward", self._start, duration)
        if (order := self._watch.orders.get("output")) is None:
            return
        # An input that was written in place no longer shows what went in.
        causes = [
            (shot, given)
            for shot, given in self._causes
            if not any(given.same_as(tensor) for _, tensor in outputs)
        ]
        for path, tensor in outputs:
            self._measurer.tensor(
                order, self._site, "output", path, self.call, tensor, extras, causes
            )


def _wait_for(tensors: Tensors) -> None:
    """Or a span would time a kernel's launch, rather than the kernel."""
    for _, tensor in tensors:
        if not is_on_host(tensor):
            tensor.device.sync()
            return

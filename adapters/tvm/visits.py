"""One visit to a site, be it a module, a binding, a kernel or `inspect`: its tensors and span."""

import time
from typing import Any

from debug_agent.adapters.core.probes import Watch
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
        self._measure("input", inputs)
        if watch.trace:
            _wait_for(inputs)
            self._start, self._began = self._recorder.stamp(), time.perf_counter_ns()

    def end(self, outputs: Tensors, extras: tuple[Any, ...] = ()) -> None:
        if traced := self._watch.trace:
            _wait_for(outputs)
            duration = time.perf_counter_ns() - self._began
            self._recorder.span(traced, self._site, "forward", self._start, duration)
        self._measure("output", outputs, extras)

    def _measure(self, kind: str, tensors: Tensors, extras: tuple[Any, ...] = ()) -> None:
        if (order := self._watch.orders.get(kind)) is not None:
            for path, tensor in tensors:
                self._measurer.tensor(order, self._site, kind, path, self.call, tensor, extras)


def _wait_for(tensors: Tensors) -> None:
    """Or a span would time a kernel's launch, rather than the kernel."""
    for _, tensor in tensors:
        if not is_on_host(tensor):
            tensor.device.sync()
            return

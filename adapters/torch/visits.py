"""One visit to a site, be it a module, an op or `inspect`: its number, tensors, span and range."""

import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from debug_agent.adapters.core.probes import Watch
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.core.trees import leaves
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.checkpoints import Checkpoints
from debug_agent.adapters.torch.gradients import Gradients
from debug_agent.adapters.torch.measure import Measurer


class Visits:
    def __init__(self, runtime: Runtime, measurer: Measurer) -> None:
        self.gradients = Gradients(runtime.guard)
        self._runtime = runtime
        self._measurer = measurer
        self._checkpoints = Checkpoints()

    def number(self, site: Site) -> tuple[str, int]:
        """The phase and the call number of a visit that begins now."""
        moment = self._runtime.clock.moment
        if not compat.in_backward():
            call = moment.next_call(site.name)
            self._checkpoints.remember(site, call)
            return "forward", call
        repeated = self._checkpoints.repeated_call(site)
        return "recompute", moment.next_call(
            site.name, "recompute"
        ) if repeated is None else repeated

    def inputs(
        self, site: Site, watch: Watch, phase: str, call: int, args: Any, kwargs: Any
    ) -> None:
        if order := watch.orders.get("input"):
            self._measurer.nested(order, site, "input", phase, call, dict(enumerate(args)) | kwargs)

    def outputs(
        self,
        site: Site,
        watch: Watch,
        phase: str,
        call: int,
        value: object,
        extras: tuple[Any, ...] = (),
    ) -> None:
        order = watch.orders.get("output")
        if order is not None or "grad" in watch.orders:
            for path, tensor in leaves(value, Tensor):
                if order is not None:
                    self._measurer.tensor(order, site, "output", path, phase, call, tensor, extras)
                self.gradient(site, watch, path, call, tensor)

    def gradient(self, site: Site, watch: Watch, path: str, call: int, tensor: Tensor) -> None:
        order = watch.orders.get("grad")
        if order is not None and tensor.requires_grad and torch.is_grad_enabled():
            record = partial(self._measurer.tensor, order, site, "grad", path, "backward", call)
            self.gradients.watch(tensor, record)

    def end_step(self) -> None:
        self.gradients.release()
        self._checkpoints.clear()


class Range:
    """The span and the profiler range of a visit, open until `close`."""

    def __init__(self, runtime: Runtime, site: Site, watch: Watch, phase: str) -> None:
        self._recorder, self._site, self._phase = runtime.recorder, site, phase
        self._traced = watch.trace
        self._named = ExitStack() if watch.name else None
        if self._named is not None:
            self._recorder.count(watch.name)
            with compat.unobserved():
                self._named.enter_context(torch.profiler.record_function(site.name))
            for adapter in runtime.frameworks.adapters.values():
                if (context := adapter.name(site)) is not None:
                    self._named.enter_context(context)
        self._start, self._began = self._recorder.stamp(), time.perf_counter_ns()

    def close(self) -> None:
        duration = time.perf_counter_ns() - self._began
        if self._named is not None:
            with compat.unobserved():
                self._named.close()
        if self._traced:
            self._recorder.span(self._traced, self._site, self._phase, self._start, duration)

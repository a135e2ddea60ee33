"""One visit to a site, be it a module, an op or `inspect`: its number, tensors, span and range."""

import time
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from debug_agent.adapters.core.probes import Order, Watch
from debug_agent.adapters.core.recorder import Stamp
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
        self._record = measurer.tensor  # bound once, rather than for each hook
        self._checkpoints = Checkpoints()
        self._deferred: dict[tuple[Site, int], list[tuple[Stamp, str, Tensor, int]]] = {}

    def number(self, site: Site) -> tuple[str, int]:
        """The phase and the call number of a visit that begins now."""
        moment = self._runtime.clock.moment
        if not compat.in_backward():
            call = moment.next_call(site.name)
            self._checkpoints.remember(site, call)
            return "forward", call
        repeated = self._checkpoints.repeated_call(site)
        if repeated is None:
            repeated = moment.next_call(site.name, "recompute")
        return "recompute", repeated

    def inputs(
        self, site: Site, watch: Watch, phase: str, call: int, args: Any, kwargs: Any
    ) -> None:
        if (order := watch.orders.get("input")) is None:
            return
        found = leaves(dict(enumerate(args)) | kwargs, Tensor)
        if order.hold_bytes:
            self._measurer.suspects.remember_inputs(site, call, found)
        deferred = []
        for path, tensor in found:
            if order.only_context and order.judged and self._measurer.is_on_host(tensor):
                deferred.append(
                    (self._runtime.recorder.stamp(), path, tensor, compat.version_of(tensor))
                )
            else:
                self._measurer.tensor(order, site, "input", path, phase, call, tensor)
            self.gradient(site, watch, path, call, tensor, "input_grad")
        if deferred:
            self._deferred[site, call] = deferred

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
        if (order := watch.orders.get("input")) is not None and order.judged:
            self._finish_inputs(order, site, phase, call)

    def gradient(
        self, site: Site, watch: Watch, path: str, call: int, tensor: Tensor, kind: str = "grad"
    ) -> None:
        order = watch.orders.get(kind)
        if order is not None and tensor.requires_grad and torch.is_grad_enabled():
            self.gradients.watch(tensor, self._record, order, site, kind, path, "backward", call)

    def _finish_inputs(self, order: Order, site: Site, phase: str, call: int) -> None:
        """Inputs that would only explain a fault are not measured unless there may be one."""
        deferred = self._deferred.pop((site, call), ())
        for seen, path, tensor, version in deferred if self._runtime.judge.alert else ():
            if compat.version_of(tensor) == version:
                self._measurer.tensor(order, site, "input", path, phase, call, tensor, seen=seen)
        if order.hold_bytes:
            self._measurer.suspects.call_returned(order, site, call, torch.is_grad_enabled())

    def end_step(self) -> None:
        self.gradients.release()
        self._checkpoints.clear()
        self._deferred.clear()
        self._measurer.suspects.end_step()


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

"""Turns a model's `debug_func` and `print_` calls into sites, and runs registered callbacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm_ffi import Tensor

from debug_agent.adapters.sdk import (
    Callbacks,
    Guard,
    Probe,
    ProbeState,
    Site,
    SiteRequest,
    Sites,
    Steps,
    TensorRequest,
    current_adapter,
)
from debug_agent.adapters.tvm import compat
from debug_agent.adapters.tvm.measure import Measurer
from debug_agent.adapters.tvm.specs import FRAMEWORK
from debug_agent.adapters.tvm.visits import OpenVisit
from debug_agent.protos import wire_pb2 as wire

_NOTHING_REQUESTED = SiteRequest({}, (), ())


class DebugCalls:
    """Replaces the VM's debug builtin, in each VM that is created from now until `close`."""

    def __init__(
        self, guard: Guard, steps: Steps, sites: Sites, callbacks: Callbacks, measurer: Measurer
    ) -> None:
        self._guard = guard
        self._steps = steps
        self._sites = sites
        self._callbacks = callbacks
        self._measurer = measurer
        self._direct: dict[str, TensorRequest] = {}
        self._builtin = compat.builtin(compat.DEBUG_CALL)
        tvm.register_global_func(compat.DEBUG_CALL, _stand_in(self._builtin), override=True)

    def invoke(self, *arguments: Any) -> None:
        """Records the call. A TVM global function of this name still runs, and may raise."""
        known = True
        with self._guard:
            name, source, args = compat.split_debug_call(arguments)
            known = tvm.get_global_func(name, allow_missing=True) is not None
            self._record(name, source, args, known)
        if known:
            self._builtin(*arguments)

    def close(self) -> None:
        tvm.register_global_func(compat.DEBUG_CALL, self._builtin, override=True)

    def _record(self, name: str, source: str, args: tuple[Any, ...], known: bool) -> None:
        self._steps.begin()
        label = "print_" if name == compat.DEBUG_PRINT else name
        site = self._sites.declare(label, FRAMEWORK, "debug_func", source)
        positions = [index for index, arg in enumerate(args) if isinstance(arg, Tensor)]
        value = args[positions[0]] if positions else tvm.runtime.tensor(np.empty(0, np.float32))
        extras = tuple(arg for index, arg in enumerate(args) if index not in positions[:1])
        asked = site.request or _NOTHING_REQUESTED
        visit = OpenVisit(self._measurer, site, asked, [])
        visit.end([])
        request = asked.tensors.get("output")
        path = str(positions[0]) if len(positions) > 1 else ""
        if request is not None:
            self._measurer.record(request, site, "output", path, visit.call, value, extras)
            self._store_others(request, site, visit.call, {i: args[i] for i in positions[1:]})
        called = request is not None and any(
            state.probe.callback == label for state in request.call
        )
        if not called and (label in self._callbacks.named or not known):
            direct = self._direct_request(label)
            self._measurer.record(direct, site, "output", path, visit.call, value, extras)
            if direct.call[0].dropped and label in self._callbacks.named:
                self._guard.report(direct.call[0].skip_reason, key=f"callback {label}")

    def _store_others(
        self, request: TensorRequest, site: Site, call: int, tensors: dict[int, Any]
    ) -> None:
        """Records the other tensor arguments, without callbacks, which got them as extras."""
        if tensors and (request.needs_summary or request.dump):
            quiet = TensorRequest(request.probes, "output", callbacks=False)
            for index, tensor in tensors.items():
                self._measurer.record(quiet, site, "output", str(index), call, tensor)

    def _direct_request(self, name: str) -> TensorRequest:
        """The model has asked for this callback itself, so it needs no probe."""
        if name not in self._direct:
            probe = wire.Probe(name=name, actions=["call"], tensors=["output"], callback=name)
            self._direct[name] = TensorRequest((ProbeState(Probe.decode(probe)),))
        return self._direct[name]


def _stand_in(builtin: Callable[..., object]) -> Callable[..., None]:
    def invoke(*args: Any) -> None:
        adapter = current_adapter("tvm")
        (builtin if adapter is None else adapter.debug_calls.invoke)(*args)

    return invoke

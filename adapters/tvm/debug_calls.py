"""A model's own `debug_func` and `print_` calls, as sites and as calls of registered callbacks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm_ffi import Tensor

from debug_agent.adapters.core.plan import Probe
from debug_agent.adapters.core.probes import Order, ProbeState, Watch
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.session import session
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.tvm import compat
from debug_agent.adapters.tvm.current import current_adapter
from debug_agent.adapters.tvm.measure import Measurer
from debug_agent.adapters.tvm.specs import FRAMEWORK
from debug_agent.adapters.tvm.visits import OpenVisit
from debug_agent.protos import wire_pb2 as wire

_UNWATCHED = Watch({}, (), ())


class DebugCalls:
    """Stands in for the VM's builtin, in each VM that is made from now until `close`."""

    def __init__(self, runtime: Runtime, measurer: Measurer) -> None:
        self._runtime = runtime
        self._measurer = measurer
        self._direct: dict[str, Order] = {}
        self._builtin = tvm.get_global_func(compat.DEBUG_CALL)
        tvm.register_global_func(compat.DEBUG_CALL, _stand_in(self._builtin), override=True)

    def invoke(self, effect: None, name: str, source: str, *args: Any) -> None:
        """A function that TVM knows by this name runs as it always did, errors and all."""
        known = tvm.get_global_func(name, allow_missing=True) is not None
        with self._runtime.guard:
            self._record(str(name), str(source), args, known)
        if known:
            self._builtin(effect, name, source, *args)

    def close(self) -> None:
        tvm.register_global_func(compat.DEBUG_CALL, self._builtin, override=True)

    def _record(self, name: str, source: str, args: tuple[Any, ...], known: bool) -> None:
        runtime = self._runtime
        runtime.begin_step()
        label = "print_" if name == compat.DEBUG_PRINT else name
        site = runtime.sites.declare(label, FRAMEWORK, "debug_func", source)
        places = [index for index, arg in enumerate(args) if isinstance(arg, Tensor)]
        value = args[places[0]] if places else tvm.runtime.tensor(np.empty(0, np.float32))
        extras = tuple(arg for index, arg in enumerate(args) if index not in places[:1])
        watch = site.watch or _UNWATCHED
        visit = OpenVisit(runtime, self._measurer, site, watch, [])
        visit.end([])
        order = watch.orders.get("output")
        path = str(places[0]) if len(places) > 1 else ""
        if order is not None:
            self._measurer.tensor(order, site, "output", path, visit.call, value, extras)
            self._store_others(order, site, visit.call, {i: args[i] for i in places[1:]})
        called = order is not None and any(state.probe.callback == label for state in order.call)
        if not called and (label in session.callbacks or not known):
            direct = self._direct_order(label)
            self._measurer.tensor(direct, site, "output", path, visit.call, value, extras)
            if direct.call[0].dropped and label in session.callbacks:
                runtime.guard.report(direct.call[0].trouble, key=f"callback {label}")

    def _store_others(self, order: Order, site: Site, call: int, tensors: dict[int, Any]) -> None:
        """A callback has had these as extras, and is not called again."""
        if tensors and (order.needs_summary or order.dump):
            quiet = replace(order, call=(), needs_value=bool(order.dump))
            for index, tensor in tensors.items():
                self._measurer.tensor(quiet, site, "output", str(index), call, tensor)

    def _direct_order(self, name: str) -> Order:
        """The model has asked for this callback itself, so it needs no probe."""
        if name not in self._direct:
            probe = wire.Probe(name=name, actions=["call"], tensors=["output"], callback=name)
            self._direct[name] = Order.of((ProbeState(Probe.decode(probe)),))
        return self._direct[name]


def _stand_in(builtin: Callable[..., object]) -> Callable[..., None]:
    def invoke(*args: Any) -> None:
        adapter = current_adapter()
        (builtin if adapter is None else adapter.debug_calls.invoke)(*args)

    return invoke

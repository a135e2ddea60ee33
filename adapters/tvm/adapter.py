"""Puts the parts of the TVM adapter together."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tvm
from numpy.typing import NDArray
from tvm import relax
from tvm.relax.frontend import nn
from tvm_ffi import Array, Tensor

from debug_agent.adapters.sdk import Adapter, Later, ListingOptions, Runtime, Site, leaves
from debug_agent.adapters.tvm import compat, frontend, machines, measure, variants
from debug_agent.adapters.tvm.calls import OutermostCalls
from debug_agent.adapters.tvm.debug_calls import DebugCalls
from debug_agent.adapters.tvm.gates import Gates
from debug_agent.adapters.tvm.listing import Listing
from debug_agent.adapters.tvm.specs import ENTER, FRAMEWORK
from debug_agent.adapters.tvm.visits import OpenVisit


class TvmAdapter(Adapter):
    tensor_types = (*frontend.SYMBOLIC, Tensor, Array)

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        guard, steps, sites = runtime.guard, runtime.steps, runtime.sites
        self._measurer = measurer = measure.Measurer(runtime.recorder, runtime.tensors)
        calls = OutermostCalls(steps, sites, measurer)
        self.debug_calls = DebugCalls(guard, steps, sites, runtime.callbacks, measurer)
        self.gates = Gates(steps, sites, measurer, calls)
        self.machines = machines.Machines(guard, steps, sites, measurer, self.debug_calls, calls)
        self._listed: set[tuple[ListingOptions, str]] = set()
        patches = runtime.frameworks.patches
        patches.on_undo(self.debug_calls.close)
        export = partial(frontend.gated_export, guard, self.list_functions)
        patches.wrap(*compat.exporter(), export)
        patches.wrap(relax, "build", self._list_and_build)
        patches.wrap(*compat.builder(), self._list_and_build)
        patches.wrap(relax.VirtualMachine, "__init__", self._make_machine)

    def adopt(self, model: object, name: str) -> bool:
        vm = getattr(model, "vm", model)  # what `nn.Module.jit` returns has one
        if not isinstance(vm, relax.VirtualMachine):
            return isinstance(model, nn.Module)  # its sites appear as it is exported
        machines.instrument_vm(vm).probing.prefix = name and f"{name}."
        return True

    def inspect(self, value: Any, site: Site, extras: tuple[Any, ...]) -> Any:
        if leaves(value, frontend.SYMBOLIC):
            frontend.emit_inspect(self.runtime.guard, site, value, extras)
        elif site.request is not None:
            visit = OpenVisit(self._measurer, site, site.request, [])
            visit.end(measure.tensors_in(value), extras)
        return value

    def fetch_later(self, tensor: Any) -> Later[NDArray[Any]]:
        if isinstance(tensor, Tensor) and measure.is_readable(tensor):
            return lambda deliver, _lost: deliver(measure.copy_to_host(tensor))
        return lambda _deliver, lost: lost(measure.UNREADABLE)

    def end_step(self) -> None:
        self.gates.end_step()

    def remarks(self) -> list[str]:
        remarks = list(compat.faults)
        asked = {kind for state in self.runtime.sites.live for kind in state.probe.tensors}
        if lacking := sorted(asked & {"unclipped_grad", "attention_logits", "unit_peaks"}):
            remarks.append(f"TVM's sites have no {' or '.join(lacking)}")
        if self._measurer.has_waited:
            remarks.append("each probed tensor is copied to the host, which waits for its device")
        if self._measurer.has_timed_a_dispatch:
            remarks.append("a span on a device is the time of the dispatch, not of the kernels")
        return remarks

    def list_functions(self, mod: tvm.IRModule) -> None:
        """Stores a listing of each Relax function for each `[graph.*]`, once."""
        runtime = self.runtime
        with runtime.guard:
            runtime.steps.wake()
            if runtime.steps.closed or not (sections := runtime.steps.offered.graphs):
                return
            for name, function in variants.own_functions(mod).items():
                listing = Listing(name, function)
                digest = listing.hash()
                for options in sections:
                    if (options, digest) not in self._listed:
                        self._listed.add((options, digest))
                        text = listing.text(options)
                        runtime.recorder.listing(options.name, digest, FRAMEWORK, text)

    def _list_and_build(
        self, build: Callable[..., Any], mod: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(mod, tvm.IRModule):
            self.list_functions(mod)
        return build(mod, *args, **kwargs)

    def _make_machine(
        self, initialize: Any, vm: Any, rt_mod: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Instruments each new VM, unless its executable has sites of its own."""
        initialize(vm, rt_mod, *args, **kwargs)
        with self.runtime.guard:
            found = self.runtime.sites.discovers and not machines.is_remote(vm)
            if found and not compat.calls_function(rt_mod, ENTER):
                machines.convert(vm, machines.VmState(relays_debug_calls=False))

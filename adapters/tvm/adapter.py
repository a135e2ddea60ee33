"""Puts the parts of the TVM adapter together."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import tvm
from numpy.typing import NDArray
from tvm import relax
from tvm.relax.frontend import nn
from tvm_ffi import Array, Tensor

from debug_agent.adapters.core.adapter import Adapter
from debug_agent.adapters.core.plan import Graph
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.core.trees import leaves
from debug_agent.adapters.tvm import compat, frontend, machines, measure, twins
from debug_agent.adapters.tvm.debug_calls import DebugCalls
from debug_agent.adapters.tvm.gates import Gates
from debug_agent.adapters.tvm.listing import Listing
from debug_agent.adapters.tvm.specs import ENTER, FRAMEWORK
from debug_agent.adapters.tvm.steps import Steps
from debug_agent.adapters.tvm.visits import OpenVisit


class TvmAdapter(Adapter):
    tensor_types = (*frontend.SYMBOLIC, Tensor, Array)

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        steps = Steps(runtime)
        self._measurer = measure.Measurer(runtime)
        self.debug_calls = DebugCalls(runtime, self._measurer)
        self.gates = Gates(runtime, self._measurer, steps)
        self.machines = machines.Machines(runtime, self._measurer, self.debug_calls, steps)
        self._listed: set[tuple[Graph, str]] = set()
        self._hooks = ExitStack()
        self._hooks.callback(self.debug_calls.close)
        export = frontend.exporting(runtime, compat.Exporter.build, self.list_functions)
        build = self._listing_first(relax.build)
        for owner, name, replacement in [
            (compat.Exporter, "build", export),
            (relax, "build", build),
            (relax.vm_build, "build", build),
            (relax.VirtualMachine, "__init__", self._discovering(relax.VirtualMachine.__init__)),
        ]:
            self._hooks.enter_context(compat.replaced(owner, name, replacement))

    def adopt(self, model: object, name: str) -> bool:
        vm = getattr(model, "vm", model)  # what `nn.Module.jit` returns has one
        if not isinstance(vm, relax.VirtualMachine):
            return isinstance(model, nn.Module)  # its sites appear as it is exported
        machines.instrument_vm(vm).probing.prefix = name and f"{name}."
        return True

    def inspect(self, value: Any, site: Site, extras: tuple[Any, ...]) -> Any:
        if leaves(value, frontend.SYMBOLIC):
            frontend.emit_inspect(self.runtime, site, value, extras)
        elif site.watch is not None:
            visit = OpenVisit(self.runtime, self._measurer, site, site.watch, [])
            visit.end(measure.tensors_in(value), extras)
        return value

    def fetch(self, tensor: Any, deliver: Callable[[NDArray[Any]], None]) -> None:
        if isinstance(tensor, Tensor) and measure.is_readable(tensor):
            deliver(measure.copy_to_host(tensor))
        else:
            self.runtime.recorder.outbox.lose("notes")

    def end_step(self) -> None:
        self.gates.end_step()

    def remarks(self) -> list[str]:
        waits = "each probed tensor is copied to the host, which waits for its device"
        return [waits] if self._measurer.has_waited else []

    def close(self) -> None:
        self._hooks.close()

    def list_functions(self, mod: tvm.IRModule) -> None:
        """Stores a listing of each Relax function for each `[graph.*]`, once."""
        runtime = self.runtime
        with runtime.guard:
            runtime.wake()
            if runtime.closed or not (sections := runtime.offered.graphs):
                return
            for name, function in twins.own_functions(mod).items():
                listing = Listing(name, function)
                digest = listing.hash()
                for options in sections:
                    if (options, digest) not in self._listed:
                        self._listed.add((options, digest))
                        text = listing.text(options)
                        runtime.recorder.listing(options.name, digest, FRAMEWORK, text)

    def _listing_first(self, build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def listing(mod: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(mod, tvm.IRModule):
                self.list_functions(mod)
            return build(mod, *args, **kwargs)

        return listing

    def _discovering(self, initialize: Callable[..., None]) -> Callable[..., None]:
        """Instruments each new VM, unless its executable has sites of its own."""

        @functools.wraps(initialize)
        def discovering(vm: Any, rt_mod: Any, *args: Any, **kwargs: Any) -> None:
            initialize(vm, rt_mod, *args, **kwargs)
            with self.runtime.guard:
                found = self.runtime.discovers and not self.runtime.closed
                if (
                    found
                    and not machines.is_remote(vm)
                    and not compat.calls_function(rt_mod, ENTER)
                ):
                    machines.convert(vm, machines.Probing(relays_debug_calls=False))

        return discovering

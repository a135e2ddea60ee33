"""`instrument_vm`: intercepts calls of a VM's functions, and records the kernels of probed ones."""

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm.relax import VirtualMachine

from debug_agent.adapters.sdk import Guard, Site, Sites, Steps, WeakKeys, current_adapter, switches
from debug_agent.adapters.tvm import compat
from debug_agent.adapters.tvm.calls import OutermostCalls
from debug_agent.adapters.tvm.debug_calls import DebugCalls
from debug_agent.adapters.tvm.kernels import FunctionKernels, KernelInstrument
from debug_agent.adapters.tvm.measure import Measurer, tensors_in
from debug_agent.adapters.tvm.specs import FRAMEWORK
from debug_agent.adapters.tvm.visits import OpenVisit

BYPASSED = (
    "a VM ran a function that was fetched before instrument_vm or attach, or ran it through "
    'time_evaluator, so its kernels are not recorded; fetch it again with vm["NAME"]'
)
NO_INSTRUCTIONS = (
    '{} ran no instruction that can be followed; build it with exec_mode="bytecode", the default'
)


@dataclass
class VmState:
    """Kept on the VM, which may outlive any runtime."""

    prefix: str = ""
    relays_debug_calls: bool = True
    """False if the VM was created after `DebugCalls` replaced the builtin."""
    is_asked_for: bool = False
    """Whether the program gave the VM to `attach` or `instrument_vm`."""
    user_hook: Any = None
    bypass_detector: Any = None
    is_instrumented: bool = False


class ProbedMachine(VirtualMachine):  # type: ignore[misc]
    """Swapped in as a VM's class, since a VM has no other hook at the start of a call."""

    probing: VmState

    def __getitem__(self, key: str) -> Any:
        function = super().__getitem__(key)
        if key == compat.EFFECT_SETUP:
            return function
        return functools.partial(self._run, key, function)

    def invoke_stateful(self, func_name: str) -> None:
        self._run(func_name, functools.partial(super().invoke_stateful, func_name))

    def invoke_closure(self, closure: Any, *args: Any) -> Any:
        return self._run("closure", functools.partial(super().invoke_closure, closure), *args)

    def set_instrument(self, instrument: Any) -> None:
        super().set_instrument(instrument)
        self.probing.user_hook, self.probing.bypass_detector = instrument, None

    def _run(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        adapter = current_adapter("tvm")
        if adapter is None:
            return function(*args)
        return adapter.machines.run(self, self.probing.prefix + name, function, args)


def instrument_vm(vm: VirtualMachine) -> VirtualMachine:
    """Makes a site of each kernel call of a VM that is already built, and returns the same VM.

    Fetch functions, as in `vm["main"]`, after this. Nothing is recorded before `attach`.
    """
    if not isinstance(vm, VirtualMachine):
        raise TypeError(
            f"instrument_vm takes a relax.VirtualMachine, not a {type(vm).__name__}; make one "
            "with relax.VirtualMachine(executable, device), or use instrument_module"
        )
    if is_remote(vm):
        raise ValueError("this VM runs in another process, over RPC; attach in that process")
    if not (switches.is_on(switches.DISABLE) or isinstance(vm, ProbedMachine)):
        convert(vm, VmState())
        with current_guard():
            _detect_bypass(vm)
    if isinstance(vm, ProbedMachine):
        vm.probing.is_asked_for = True
    return vm


def current_guard() -> Guard:
    """The runtime's guard, or a new guard if the program calls us before `attach`."""
    adapter = current_adapter("tvm")
    guard: Guard = Guard() if adapter is None else adapter.runtime.guard
    return guard


def is_remote(vm: VirtualMachine) -> bool:
    return bool(vm.module.kind == "rpc")


def convert(vm: VirtualMachine, probing: VmState) -> None:
    """Makes `vm` a `ProbedMachine` in place, keeping any subclass of the user's."""
    own = type(vm)
    vm.probing = probing
    vm.__class__ = (
        ProbedMachine if own is VirtualMachine else type(own.__name__, (ProbedMachine, own), {})
    )


def _detect_bypass(vm: VirtualMachine) -> None:
    """Until we first intercept a call, an instrument warns of any call that bypasses us."""
    machine, idle = weakref.ref(vm), compat.idle_instrument()

    def bypassed(*_: object) -> None:
        with (guard := current_guard()):
            if (living := machine()) is not None:
                compat.set_instrument(living, idle)
            if current_adapter("tvm") is not None:
                guard.report(BYPASSED)

    vm.probing.bypass_detector = tvm_ffi.convert(bypassed)  # held: it replaces itself as it runs
    compat.set_instrument(vm, vm.probing.bypass_detector)


class Machines:
    def __init__(
        self,
        guard: Guard,
        steps: Steps,
        sites: Sites,
        measurer: Measurer,
        debug_calls: DebugCalls,
        calls: OutermostCalls,
    ) -> None:
        self._guard = guard
        self._steps = steps
        self._sites = sites
        self._measurer = measurer
        self._debug_calls = debug_calls
        self._calls = calls
        self._functions: WeakKeys[ProbedMachine, dict[str, FunctionKernels]]
        self._functions = WeakKeys()

    def run(
        self, vm: ProbedMachine, name: str, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any:
        guard, site, visit, cleanup = self._guard, None, None, ExitStack()
        with guard:
            site = self._begin(vm, name, cleanup)
            if site.request is not None:
                visit = OpenVisit(self._measurer, site, site.request, tensors_in(args))
        try:
            result = function(*args)
        finally:
            with guard:
                cleanup.close()
        with guard:
            if visit is not None:
                visit.end(tensors_in(result))
            elif site is not None:
                self._calls.check_result(site, result)
        return result

    def _begin(self, vm: ProbedMachine, name: str, cleanup: ExitStack) -> Site:
        probing = vm.probing
        self._calls.function_called(name)
        self._calls.depth += 1
        cleanup.callback(self._leave)
        functions = self._functions.setdefault(vm, {})
        if name not in functions:
            functions[name] = FunctionKernels(self._sites.declare(name, FRAMEWORK, "function", ""))
        known = functions[name]
        relays = known.has_debug_calls and probing.relays_debug_calls
        is_wanted = self._has_kernel_sites(probing, name) and known.is_wanted(self._sites.probes)
        # Never swap the instrument in a nested call: the running outer call still needs it.
        if not probing.is_instrumented and (relays or is_wanted):
            instrument = KernelInstrument(
                self._guard,
                self._sites,
                self._measurer,
                self._debug_calls,
                known,
                probing.user_hook,
            )
            compat.set_instrument(vm, instrument)
            probing.is_instrumented, probing.bypass_detector = True, None
            cleanup.callback(self._remove_instrument, vm, known, instrument)
        return known.site

    def _has_kernel_sites(self, probing: VmState, name: str) -> bool:
        """An instrument enters Python at every instruction, so a budget alone does not set one."""
        if probing.is_asked_for or self._steps.plan.arms(name, on_cpu=True):
            return True
        if any(state.probe.may_tap for state in self._sites.probes):
            return True
        self._sites.note_compiled_code()
        return False

    def _leave(self) -> None:
        self._calls.depth -= 1

    def _remove_instrument(
        self, vm: ProbedMachine, known: FunctionKernels, instrument: KernelInstrument
    ) -> None:
        compat.set_instrument(vm, vm.probing.user_hook)
        vm.probing.is_instrumented = False
        if sys.exception() is None:  # else it may have stopped short of some kernels
            known.finish(self._sites.probes)
            if not instrument.has_run:
                self._guard.report(NO_INSTRUCTIONS.format(known.site.name))
        self._measurer.recorder.list_sites()

"""`instrument_vm`: notices each call of a VM's functions, and follows those that are watched."""

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm.relax import VirtualMachine

from debug_agent.adapters.core import switches
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.tvm import compat
from debug_agent.adapters.tvm.current import current_adapter
from debug_agent.adapters.tvm.debug_calls import DebugCalls
from debug_agent.adapters.tvm.kernels import Follower, Survey
from debug_agent.adapters.tvm.measure import Measurer, tensors_in
from debug_agent.adapters.tvm.specs import FRAMEWORK
from debug_agent.adapters.tvm.steps import Steps
from debug_agent.adapters.tvm.visits import OpenVisit

BYPASSED = (
    "a VM ran a function that was fetched before instrument_vm or attach, or ran it through "
    'time_evaluator, so its kernels are not recorded; fetch it again with vm["NAME"]'
)
NO_INSTRUCTIONS = (
    '{} ran no instruction that can be followed; build it with exec_mode="bytecode", the default'
)


@dataclass
class Probing:
    """Kept on the VM, which may outlive any runtime."""

    prefix: str = ""
    relays_debug_calls: bool = True
    """False if the VM is known to have our function for them."""
    users_own: Any = None
    sentry: Any = None
    followed: bool = False


class ProbedMachine(VirtualMachine):  # type: ignore[misc]
    """The class that a VM is given: it has no other hook at the start of a call."""

    probing: Probing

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
        self.probing.users_own, self.probing.sentry = instrument, None

    def _run(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        adapter = current_adapter()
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
        convert(vm, Probing())
        _post_sentry(vm)
    return vm


def is_remote(vm: VirtualMachine) -> bool:
    return bool(vm.module.kind == "rpc")


def convert(vm: VirtualMachine, probing: Probing) -> None:
    own = type(vm)
    vm.probing = probing
    vm.__class__ = (
        ProbedMachine if own is VirtualMachine else type(own.__name__, (ProbedMachine, own), {})
    )


def _post_sentry(vm: VirtualMachine) -> None:
    """Until the first call that we notice, an instrument tells of any call that we do not."""
    machine = weakref.ref(vm)

    def bypassed(*_: object) -> None:
        if (living := machine()) is not None:
            compat.set_instrument(living, compat.idle_instrument())
        if (adapter := current_adapter()) is not None:
            adapter.runtime.guard.report(BYPASSED)

    vm.probing.sentry = tvm_ffi.convert(bypassed)  # held, since it replaces itself as it runs
    compat.set_instrument(vm, vm.probing.sentry)


class Machines:
    def __init__(
        self, runtime: Runtime, measurer: Measurer, debug_calls: DebugCalls, steps: Steps
    ) -> None:
        self._runtime = runtime
        self._measurer = measurer
        self._debug_calls = debug_calls
        self._steps = steps
        self._surveys: weakref.WeakKeyDictionary[ProbedMachine, dict[str, Survey]]
        self._surveys = weakref.WeakKeyDictionary()

    def run(
        self, vm: ProbedMachine, name: str, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any:
        guard, visit, cleanup = self._runtime.guard, None, ExitStack()
        with guard:
            visit = self._begin(vm, name, args, cleanup)
        try:
            result = function(*args)
        finally:
            with guard:
                cleanup.close()
        if visit is not None:
            with guard:
                visit.end(tensors_in(result))
        return result

    def _begin(
        self, vm: ProbedMachine, name: str, args: tuple[Any, ...], cleanup: ExitStack
    ) -> OpenVisit | None:
        runtime, probing = self._runtime, vm.probing
        self._steps.function_called(name)
        self._steps.depth += 1
        cleanup.callback(self._leave)
        surveys = self._surveys.setdefault(vm, {})
        if name not in surveys:
            surveys[name] = Survey(runtime.sites.declare(name, FRAMEWORK, "function", ""))
        survey = surveys[name]
        relays = survey.has_debug_calls and probing.relays_debug_calls
        # A VM that is running cannot be left without the instrument that it started a call with.
        if not probing.followed and (relays or survey.is_wanted(runtime.sites.probes)):
            follower = Follower(
                runtime, self._measurer, self._debug_calls, survey, probing.users_own
            )
            compat.set_instrument(vm, follower)
            probing.followed, probing.sentry = True, None
            cleanup.callback(self._unfollow, vm, survey, follower)
        if (watch := survey.site.watch) is None:
            return None
        return OpenVisit(runtime, self._measurer, survey.site, watch, tensors_in(args))

    def _leave(self) -> None:
        self._steps.depth -= 1

    def _unfollow(self, vm: ProbedMachine, survey: Survey, follower: Follower) -> None:
        compat.set_instrument(vm, vm.probing.users_own)
        vm.probing.followed = False
        if sys.exception() is None:  # else it may have stopped short of some kernels
            survey.finish(self._runtime.sites.probes)
            if not follower.has_run:
                self._runtime.guard.report(NO_INSTRUCTIONS.format(survey.site.name))
        self._runtime.list_sites()

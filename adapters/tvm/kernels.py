"""Makes a site of each kernel call of a VM function, by way of the VM's instrument."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tvm import relax
from tvm_ffi import Function, Tensor

from debug_agent.adapters.sdk import Guard, Probes, Site, Sites
from debug_agent.adapters.tvm import compat
from debug_agent.adapters.tvm.debug_calls import DebugCalls
from debug_agent.adapters.tvm.measure import Measurer, Tensors, tensors_in
from debug_agent.adapters.tvm.specs import ENTER, FRAMEWORK, TAP
from debug_agent.adapters.tvm.visits import OpenVisit

_NO_KERNELS = (*compat.BOOKKEEPING, ENTER, TAP)
_SKIP = relax.VMInstrumentReturnKind.SKIP_RUN


@dataclass(eq=False)
class FunctionKernels:
    """The kernels seen so far in one function of one VM. Only running it reveals them."""

    site: Site
    kernels: dict[tuple[str, int], Site] = field(default_factory=dict)
    probes: Probes | None = None
    """The probes in force when the function last ran with our instrument."""
    covered: list[Site] = field(default_factory=list)
    has_debug_calls: bool = False

    def is_wanted(self, probes: Probes) -> bool:
        """Whether to instrument this call. New probes force it, as other branches may run now."""
        if self.probes is None or (probes and probes is not self.probes):
            return True
        return any(site.request is not None for site in self.covered)

    def finish(self, probes: Probes) -> None:
        self.probes = probes
        self.covered = [site for site in self.kernels.values() if site.coverage.probes]


class KernelInstrument:
    """The instrument for one call of a function. The VM calls it around every instruction."""

    def __init__(
        self,
        guard: Guard,
        sites: Sites,
        measurer: Measurer,
        debug_calls: DebugCalls,
        known: FunctionKernels,
        user_hook: Any,
    ) -> None:
        self.has_run = False
        self._guard = guard
        self._sites = sites
        self._measurer = measurer
        self._debug_calls = debug_calls
        self._known = known
        self._user_hook = user_hook
        self._ordinals: Counter[str] = Counter()
        self._unwritten: set[int] = set()
        self._open: tuple[OpenVisit, list[Any]] | None = None

    def __call__(self, function: Any, name: str, before: bool, result: Any, *args: Any) -> Any:
        self.has_run = True
        if before and self._user_hook and self._user_hook(function, name, True, result, *args):
            return _SKIP
        if before and name == compat.DEBUG_CALL:
            # The VM may have been created before `DebugCalls` replaced this builtin.
            self._known.has_debug_calls = True
            self._debug_calls.invoke(*args)
            self._tell_user(function, name, result, args)
            return _SKIP
        with self._guard:
            if name == compat.ALLOCATE and not before:
                self._unwritten.add(compat.identity(result))
            elif isinstance(function, Function) and not name.startswith(_NO_KERNELS):
                self._begin(str(name), args) if before else self._end(result, args)
        if not before:
            self._tell_user(function, name, result, args)
        return None

    def _tell_user(self, function: Any, name: str, result: Any, args: tuple[Any, ...]) -> None:
        if self._user_hook:
            self._user_hook(function, name, False, result, *args)

    def _begin(self, name: str, args: tuple[Any, ...]) -> None:
        # Outputs are passed as arguments: they are the allocations that no kernel has seen yet.
        keys = [compat.identity(arg) if isinstance(arg, Tensor) else None for arg in args]
        fresh = [key in self._unwritten for key in keys]
        self._unwritten.difference_update(keys)
        site, self._open = self._site(name), None
        if (asked := site.request) is not None:
            inputs = tensors_in({i: arg for i, arg in enumerate(args) if not fresh[i]})
            outputs = [arg for i, arg in enumerate(args) if fresh[i]]
            self._open = OpenVisit(self._measurer, site, asked, inputs), outputs

    def _end(self, result: Any, args: tuple[Any, ...]) -> None:
        if self._open is not None:
            (visit, handed), self._open = self._open, None
            outputs: Tensors = tensors_in(handed[0] if len(handed) == 1 else handed)
            # A kernel with no output works in place on an unknown argument, so record them all.
            visit.end(outputs or tensors_in(result) or tensors_in(args))

    def _site(self, name: str) -> Site:
        key = (name, self._ordinals[name])
        self._ordinals[name] += 1
        site = self._known.kernels.get(key)
        if site is None:
            label = f"{self._known.site.name}.{name}#{key[1]}"
            site = self._sites.declare(label, FRAMEWORK, name, "")
            self._known.kernels[key] = site
        return site

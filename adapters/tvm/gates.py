"""The run-time side of `twins`: the two functions that an instrumented executable calls."""

import threading
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi

from debug_agent.adapters.core.probes import Probes
from debug_agent.adapters.core.rules.stop import StopRun
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.tvm.current import current_adapter
from debug_agent.adapters.tvm.measure import Measurer, tensors_in
from debug_agent.adapters.tvm.specs import ENTER, TAP, Manifest, Spec
from debug_agent.adapters.tvm.steps import Steps
from debug_agent.adapters.tvm.visits import OpenVisit

NO_TAP = (
    "{} has no tap, because of [compile] arm, ops=False, or a pass that removed its value; "
    "run instrument_module again, before other passes, and rebuild"
)


@dataclass
class _Function:
    manifest: Manifest
    tapped: list[Site]
    untapped: list[Site]
    probes: Probes | None = None
    covered: list[Site] = field(default_factory=list)
    """Those of `tapped` that one of `probes` covers: no other's gate can open."""


class Gates:
    def __init__(self, runtime: Runtime, measurer: Measurer, steps: Steps) -> None:
        self._runtime = runtime
        self._measurer = measurer
        self._steps = steps
        self._functions: dict[str, _Function] = {}
        self._taps: dict[str, tuple[Spec, Site]] = {}
        self._open: dict[tuple[int, Site], list[OpenVisit]] = {}

    def enter(self, digest: str, manifest: Any) -> bool:
        """Whether this call of a function is to run its twin."""
        function = self._functions.get(digest) or self._declare(digest, manifest)
        if function.manifest.outermost:
            self._steps.function_called(function.manifest.function)
        else:
            self._runtime.begin_step()
        if function.probes is not self._runtime.sites.probes:
            self._bind(function)
        return any(site.watch is not None for site in function.covered)

    def tap(self, text: str, values: tuple[Any, ...]) -> None:
        spec, site = self._taps.get(text) or self._decode(text)
        if (watch := site.watch) is None:
            return
        tensors = [
            found
            for path, value in zip(spec.paths, values, strict=False)
            for found in tensors_in(value, path)
        ]
        key = (threading.get_ident(), site)
        if spec.edge == "before":
            visit = OpenVisit(self._runtime, self._measurer, site, watch, tensors)
            self._open.setdefault(key, []).append(visit)
        elif spec.edge == "at":
            computed = iter(values[len(spec.paths) :])
            extras = tuple(extra[0] if extra else next(computed) for extra in spec.extras)
            OpenVisit(self._runtime, self._measurer, site, watch, []).end(tensors, extras)
        elif opened := self._open.get(key):
            opened.pop().end(tensors)

    def end_step(self) -> None:
        self._open.clear()  # a kernel that raised has left its visits open

    def _declare(self, digest: str, data: Any) -> _Function:
        manifest, sites = Manifest.decode(data.numpy().tobytes()), self._runtime.sites
        tapped = [place.declare(sites) for place in manifest.tapped]
        untapped = [place.declare(sites) for place in manifest.untapped]
        function = self._functions[str(digest)] = _Function(manifest, tapped, untapped)
        self._runtime.wake()
        self._runtime.list_sites()
        return function

    def _bind(self, function: _Function) -> None:
        function.probes = self._runtime.sites.probes
        function.covered = [site for site in function.tapped if site.probes]
        for site in reversed(function.untapped):
            for state in site.probes:
                if site.name in state.matched:
                    state.trouble = NO_TAP.format(site.name)

    def _decode(self, text: str) -> tuple[Spec, Site]:
        spec = Spec.decode(text)
        known = self._taps[str(text)] = spec, spec.place.declare(self._runtime.sites)
        return known


def register_functions() -> None:
    """For good: a VM looks them up when it is made, and keeps them through any `detach`."""
    tvm.register_global_func(ENTER, _enter, override=True)
    tvm.register_global_func(TAP, _tap, override=True)
    # These may be raised in our functions, and would leave the VM as a RuntimeError.
    for ending in (StopRun, KeyboardInterrupt):
        tvm_ffi.register_error(ending)


def _enter(digest: str, manifest: Any) -> bool:
    if (adapter := current_adapter()) is not None:
        with adapter.runtime.guard:
            return adapter.gates.enter(digest, manifest)
    return False


def _tap(text: str, *values: Any) -> None:
    if (adapter := current_adapter()) is not None:
        with adapter.runtime.guard:
            adapter.gates.tap(text, values)

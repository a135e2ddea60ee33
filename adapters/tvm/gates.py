"""The run-time side of `variants`: the two functions that an instrumented executable calls."""

import threading
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi

from debug_agent.adapters.sdk import Probes, Site, Sites, Steps, StopRun, current_adapter
from debug_agent.adapters.tvm.calls import OutermostCalls
from debug_agent.adapters.tvm.measure import Measurer, tensors_in
from debug_agent.adapters.tvm.specs import ENTER, TAP, Manifest, TapSpec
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
    """The sites in `tapped` that `probes` cover. Only their gates can open."""


class _OpenVisits(threading.local):
    """The sites that this thread's call has entered and not yet left."""

    def __init__(self) -> None:
        self.by_site: dict[Site, list[OpenVisit]] = {}


class Gates:
    def __init__(
        self, steps: Steps, sites: Sites, measurer: Measurer, calls: OutermostCalls
    ) -> None:
        self._steps = steps
        self._sites = sites
        self._measurer = measurer
        self._calls = calls
        self._functions: dict[str, _Function] = {}
        self._taps: dict[str, tuple[TapSpec, Site]] = {}
        self._open = _OpenVisits()

    def enter(self, digest: str, manifest: Any) -> bool:
        """True if this call of a function must run the variant with taps."""
        function = self._functions.get(digest) or self._declare(digest, manifest)
        if function.manifest.outermost:
            self._calls.function_called(function.manifest.function)
        else:
            self._steps.begin()
        if function.probes is not self._sites.probes:
            self._bind(function)
        return any(site.request is not None for site in function.covered)

    def tap(self, text: str, values: tuple[Any, ...]) -> None:
        spec, site = self._taps.get(text) or self._decode(text)
        if (asked := site.request) is None:
            return
        tensors = [
            found
            for path, value in zip(spec.paths, values, strict=False)
            for found in tensors_in(value, path)
        ]
        if spec.edge == "before":
            visit = OpenVisit(self._measurer, site, asked, tensors)
            self._open.by_site.setdefault(site, []).append(visit)
        elif spec.edge == "at":
            computed = iter(values[len(spec.paths) :])
            extras = tuple(extra[0] if extra else next(computed) for extra in spec.extras)
            OpenVisit(self._measurer, site, asked, []).end(tensors, extras)
        elif opened := self._open.by_site.get(site):
            opened.pop().end(tensors)

    def end_step(self) -> None:
        self._open.by_site.clear()  # a kernel that raised has left its visits open

    def _declare(self, digest: str, data: Any) -> _Function:
        manifest, sites = Manifest.decode(data.numpy().tobytes()), self._sites
        tapped = [site_spec.declare(sites) for site_spec in manifest.tapped]
        untapped = [site_spec.declare(sites) for site_spec in manifest.untapped]
        function = self._functions[str(digest)] = _Function(manifest, tapped, untapped)
        self._steps.wake()
        self._measurer.recorder.list_sites()
        return function

    def _bind(self, function: _Function) -> None:
        function.probes = self._sites.probes
        function.covered = [site for site in function.tapped if site.coverage.probes]
        for site in reversed(function.untapped):
            for state in site.probes:
                if site.name in state.matched:
                    state.skip_reason = NO_TAP.format(site.name)

    def _decode(self, text: str) -> tuple[TapSpec, Site]:
        spec = TapSpec.decode(text)
        known = self._taps[str(text)] = spec, spec.site_spec.declare(self._sites)
        return known


def register_functions() -> None:
    """Never undone: a VM looks these functions up when created, and keeps them after `detach`."""
    tvm.register_global_func(ENTER, _enter, override=True)
    tvm.register_global_func(TAP, _tap, override=True)
    # Unless registered, these exceptions would come out of the VM as a RuntimeError.
    for ending in (StopRun, KeyboardInterrupt):
        tvm_ffi.register_error(ending)


def _enter(digest: str, manifest: Any) -> bool:
    if (adapter := current_adapter("tvm")) is not None:
        with adapter.runtime.guard:
            return bool(adapter.gates.enter(digest, manifest))
    return False


def _tap(text: str, *values: Any) -> None:
    if (adapter := current_adapter("tvm")) is not None:
        with adapter.runtime.guard:
            adapter.gates.tap(text, values)

"""Decides which modules get a tap, and has a graph compiled again when it lacks a needed one."""

from collections.abc import Callable
from types import CodeType
from weakref import WeakKeyDictionary

from torch import nn

from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.torch.compiled import compat
from debug_agent.adapters.torch.compiled.marks import Layout, Place
from debug_agent.adapters.torch.hooks import Hiding
from debug_agent.adapters.torch.models import Models

NO_OPS = "ops inside a compiled graph are not sites; probe their module, or run it uncompiled"
NO_SPAN = "a scope inside a compiled graph only prefixes names; it has no span"
NO_RECOMPILE = (
    "its graph was compiled without a tap, and torch.compiler.set_stance forbids compiling again; "
    "attach, and arm the site with [compile] arm, before the first call"
)
_TAPPED_KINDS = frozenset({"input", "output", "grad"})


class Arming:
    def __init__(self, runtime: Runtime, models: Models, hiding: Hiding) -> None:
        self.recompiled: WeakKeyDictionary[CodeType, str] = WeakKeyDictionary()
        """Why we dropped a function's graphs, until it has been compiled again."""
        self._runtime = runtime
        self._models = models
        self._hiding = hiding
        self._missed: WeakKeyDictionary[CodeType, set[str]] = WeakKeyDictionary()
        self._unseen = compat.compiled_unseen()
        self._count = 0
        self._last = ""

    def arms(
        self,
        layout: Layout,
        place: Place,
        module: nn.Module,
        holder: nn.Module,
        on_cpu: Callable[[], bool],
    ) -> bool:
        if id(module) not in self._models.members and self._runtime.discovers:
            with self._hiding.paused():
                self._models.discover(holder)
        if (code := layout.code()) is not None and place.name in self._missed.get(code, ()):
            return True
        sites = self._models.counterparts(module, holder)
        return any(site.probes or self._runtime.plan.arms(site.name, on_cpu()) for site in sites)

    def review(self, layout: Layout, sites: dict[Place, Site]) -> bool:
        """Tells probes what a graph cannot give them. False if the graph has been dropped."""
        missed = {}
        for place, site in sites.items():
            if site.standing_ops:
                _explain(site, NO_OPS, ops=True)
            if not _needs_tap(site):
                continue
            if place.type == "scope":
                _explain(site, NO_SPAN)
            elif place.obstacle:
                _explain(site, place.obstacle)
            elif not place.armed:
                missed[place.name] = site
        if not missed or (code := layout.code()) is None:
            return True
        if not compat.may_recompile():
            for site in missed.values():
                _explain(site, NO_RECOMPILE)
            return True
        self._missed.setdefault(code, set()).update(missed)
        first = next(iter(missed.values())).name
        self._drop(code, f"{first} had no tap; [compile] arm gives it one in advance")
        return False

    def review_unseen(self) -> None:
        """Graphs from before `attach` have no taps; they are kept until a probe may need some."""
        runtime = self._runtime
        identity, step = runtime.launch.identity, runtime.clock.moment.step
        live = [state for state in runtime.sites.probes if not state.why_off(identity, step)]
        if not (self._unseen and live):
            return
        if not compat.may_recompile():
            for state in live:
                state.trouble = NO_RECOMPILE
            return
        while self._unseen:
            self._drop(self._unseen.pop(), "it was compiled before attach(); attach earlier")

    def remarks(self) -> list[str]:
        if not self._count:
            return []
        return [f"functions compiled again for probes: {self._count} (last {self._last})"]

    def _drop(self, code: CodeType, why: str) -> None:
        compat.forget_graphs(code)
        self.recompiled[code] = why
        self._count += 1
        self._last = f"{code.co_name} at step {self._runtime.clock.moment.step}: {why}"


def _needs_tap(site: Site) -> bool:
    watch = site.standing
    return watch is not None and bool(watch.trace or watch.name or _TAPPED_KINDS & {*watch.orders})


def _explain(site: Site, trouble: str, ops: bool = False) -> None:
    for state in site.probes:
        if state.probe.selector.chooses_ops == ops:
            state.trouble = trouble

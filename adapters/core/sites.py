"""The places that can be probed, and which probes are on each of them now."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from debug_agent.adapters.core.identity import Identity
from debug_agent.adapters.core.plan import Plan, Selector
from debug_agent.adapters.core.probes import Probes, ProbeState, Watch
from debug_agent.protos import faults

ROOT = faults.ROOT
MAX_SITES = 200_000


@dataclass(eq=False, slots=True)
class Site:
    name: str
    framework: str
    type: str
    source: str
    enclosing: "Site | None" = None
    """Set for an op site, whose `type` is then the op."""

    watch: Watch | None = None
    """What is asked in the current step. This is the gate that hot paths read."""
    standing: Watch | None = None
    """What may be asked in some coming step. Without it, the site needs no hook."""
    watch_ops: bool = False
    standing_ops: bool = False
    """The same two, for whether the ops directly inside this site are of interest."""
    probes: Probes = ()
    """Every probe whose selector covers the site, even a disabled one."""

    def is_covered_by(self, selector: Selector) -> bool:
        if self.enclosing is None:
            return selector.covers(self.name, self.type)
        return (
            selector.chooses_ops
            and selector.covers(self.enclosing.name, self.enclosing.type)
            and selector.covers_op(self.type, self.source)
        )


class Sites:
    """Binds the plan's probes to sites, and flips the sites' gates from step to step."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self.probes: Probes = ()
        self._report = report
        self._lock = threading.RLock()  # backward passes and data threads declare sites too
        self._sites: dict[tuple[object, ...], Site] = {}
        self._covered: dict[Site, None] = {}
        self._names: dict[str, Site] = {}
        self._unlisted: list[Site] = []
        self._live: frozenset[ProbeState] | None = frozenset()
        self._due: frozenset[ProbeState] = frozenset()
        self._watches: dict[Probes, Watch] = {}

    def declare(
        self, name: str, framework: str, type: str, source: str, enclosing: Site | None = None
    ) -> Site:
        """The site with this description, made and bound to the plan on first use."""
        key = (name, framework, type, source, enclosing)
        site = self._sites.get(key)
        if site is not None:
            return site
        site = Site(name, framework, type, source, enclosing)
        if len(self._sites) >= MAX_SITES:
            self._report(
                f"sites past the first {MAX_SITES} are ignored; keep step numbers and other "
                "changing values out of site names"
            )
            return site
        with self._lock:
            self._sites[key] = site
            if self._names.setdefault(name, site) is site:
                self._unlisted.append(site)
            self._bind(site)
            self._gate(site)
        return site

    def declare_op(
        self, enclosing: Site, framework: str, op: str, ordinal: int, source: str
    ) -> Site:
        return self.declare(f"{enclosing.name}:{op}#{ordinal}", framework, op, source, enclosing)

    def all(self) -> list[Site]:
        return list(self._sites.values())

    def take_unlisted(self) -> list[Site]:
        """The sites that have no row in the store yet, one for each name."""
        with self._lock:
            sites, self._unlisted = self._unlisted, []
        return sites

    def list_again(self) -> None:
        with self._lock:
            self._unlisted = list(self._names.values())

    def apply(self, plan: Plan, for_rules: Probes = ()) -> None:
        """Follow with `select`."""
        with self._lock:
            known = {state.probe: state for state in self.probes}
            self.probes = tuple(known.get(probe) or ProbeState(probe) for probe in plan.probes)
            self.probes += for_rules
            self._watches.clear()
            self._live = None
            for site in self._sites.values():
                self._bind(site)

    def select(self, identity: Identity, step: int) -> bool:
        """Sets the gates for `step`. Returns whether any `standing` may have changed."""
        if not self.probes and self._live is not None:
            return False
        live = frozenset(state for state in self.probes if not state.why_off(identity, step))
        due = frozenset(state for state in live if state.is_due(step))
        changed = live != self._live
        if changed or due != self._due:
            with self._lock:
                self._live, self._due = live, due
                for site in self._covered:
                    self._gate(site)
                self._covered = {site: None for site in self._covered if site.probes}
        return changed

    def _bind(self, site: Site) -> None:
        site.probes = tuple(s for s in self.probes if site.is_covered_by(s.probe.selector))
        if site.probes:
            self._covered[site] = None
        for state in self._own(site):
            state.matched.add(site.name)

    @staticmethod
    def _own(site: Site) -> Probes:
        """Leaves out the probes that only want the ops inside the site."""
        is_op = site.enclosing is not None
        return tuple(state for state in site.probes if state.probe.selector.chooses_ops == is_op)

    def _gate(self, site: Site) -> None:
        own, live = self._own(site), self._live or frozenset()
        inner = set(site.probes).difference(own)
        site.watch = self._watch(tuple(state for state in own if state in self._due))
        site.standing = self._watch(tuple(state for state in own if state in live))
        site.watch_ops = not inner.isdisjoint(self._due)
        site.standing_ops = not inner.isdisjoint(live)

    def _watch(self, probes: Probes) -> Watch | None:
        if probes and probes not in self._watches:
            self._watches[probes] = Watch.of(probes)
        return self._watches.get(probes)

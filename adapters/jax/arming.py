"""Gives each tap of a program its site and its number, and drops those that are not armed."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from debug_agent.adapters.core.frames import Library
from debug_agent.adapters.core.probes import Watch
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.jaxprs import beside, bodies, with_bodies, with_equations
from debug_agent.adapters.jax.places import Place, Position
from debug_agent.adapters.jax.program import Point, Program, wanting
from debug_agent.adapters.jax.scopes import Flow, Scopes
from debug_agent.adapters.jax.shards import Manual, Map
from debug_agent.adapters.jax.survey import Survey
from debug_agent.adapters.jax.taps import Tap, Visit, sink_p
from debug_agent.adapters.jax.values import is_readable

WHILE_TRIPS = 128


class _Around(NamedTuple):
    """What encloses a jaxpr."""

    callers: tuple[JaxprEqn, ...] = ()
    trips: int = 1
    maps: tuple[Map, ...] = ()

    def inside(self, flow: Flow, index: int) -> "_Around":
        eqn, maps = flow.jaxpr.eqns[index], self.maps
        if eqn.primitive.name == "shard_map":
            maps += (Map.of(eqn, flow.own_values(index)),)
        trips = {"scan": eqn.params.get("length", 1), "while": WHILE_TRIPS}
        return _Around((*self.callers, eqn), self.trips * trips.get(eqn.primitive.name, 1), maps)


class Arming:
    """Afterwards, each sink has an `index` into `program.points` in place of its `tap`."""

    def __init__(self, runtime: Runtime, program: Program, library: Library, on_cpu: bool) -> None:
        self._runtime = runtime
        self._program = program
        self._library = library
        self._on_cpu = on_cpu
        self._scopes = Scopes()
        self._sites: dict[Place, Site] = {}
        self._ordinals: Counter[tuple[Place, str]] = Counter()

    def run(self, jaxpr: Jaxpr, found: Survey) -> Jaxpr:
        self._program.op_selectors = frozenset(
            (state.probe.selector, state.probe.tensors) for state in self._runtime.sites.probes
        )
        for place in found.places:
            if place.kind == "module":
                self._site(place)
        return self._rewrite(Flow(jaxpr, found.start, set(), set()), _Around())

    def _rewrite(self, flow: Flow, around: _Around) -> Jaxpr:
        boundaries, eqns = self._scopes.find(flow), []
        for index, eqn in enumerate(flow.jaxpr.eqns):
            position = flow.positions[index]
            for place in position.place.chain():
                if place not in self._sites:
                    self._site(place, place.source or self._line(eqn, around))
            for scope, tap, var in boundaries.pop(0, ()):
                eqns += self._arm(self._sites[scope], tap, var, eqn, around)
            if eqn.primitive is sink_p:
                eqns += self._traced(eqn, position, around)
            elif inner := bodies(eqn):
                new = [
                    self._rewrite(flow.into(index, b), around.inside(flow, index)) for b in inner
                ]
                eqns.append(with_bodies(eqn, new))
            else:
                eqns += [eqn, *self._op(eqn, position, around)]
            for scope, tap, var in boundaries.get(index + 1, ()):
                if scope not in self._sites:
                    self._site(scope, self._line(flow.jaxpr.eqns[index + 1], around))
                eqns += self._arm(self._sites[scope], tap, var, eqn, around)
        return with_equations(flow.jaxpr, eqns)

    def _traced(self, eqn: JaxprEqn, position: Position, around: _Around) -> list[JaxprEqn]:
        tap: Tap = eqn.params["tap"]
        if tap.phase == "forward" and position.phase == "recompute":
            tap = replace(tap, phase="recompute")
        site = tap.visit.site or self._sites.get(position.place)
        return [] if site is None else self._arm(site, tap, eqn.invars[0], eqn, around)

    def _op(self, eqn: JaxprEqn, position: Position, around: _Around) -> list[JaxprEqn]:
        enclosing, op = self._sites.get(position.place), eqn.primitive.name
        if enclosing is None or position.phase == "recompute":
            return []
        if not any(state.probe.selector.chooses_ops for state in enclosing.probes):
            return []
        ordinal = self._ordinals[position.place, op]
        self._ordinals[position.place, op] += 1
        site = self._runtime.sites.declare_op(
            enclosing, "jax", op, ordinal, self._line(eqn, around)
        )
        visit, results = Visit(), [var for var in eqn.outvars if is_readable(var.aval)]
        tensor = "output" if position.phase == "forward" else "grad"
        sinks = []
        for number, var in enumerate(results if site.probes else ()):
            path = str(number) if len(results) > 1 else ""
            sinks += self._arm(site, Tap(visit, tensor, path, position.phase), var, eqn, around)
        return sinks

    def _arm(
        self, site: Site, tap: Tap, var: Any, eqn: JaxprEqn, around: _Around
    ) -> list[JaxprEqn]:
        program = self._program
        program.sites[site] = None
        if tap.is_weak and not self._is_armed(site, tap):
            program.unarmed.append((site, tap))
            return []
        manual = Manual.infer(var, around.maps) if around.maps else None
        program.points.append(Point(site, tap, var.aval, manual))
        program.readings += around.trips
        return [beside(eqn, sink_p, [var], [], index=len(program.points) - 1, order=tap.order)]

    def _is_armed(self, site: Site, tap: Tap) -> bool:
        is_op = site.enclosing is not None
        own = tuple(state for state in site.probes if state.probe.selector.chooses_ops == is_op)
        if wanting(Watch.of(own), tap) or (site.standing and wanting(site.standing, tap)):
            return True
        return (
            tap.tensor != "input" and not is_op and self._runtime.plan.arms(site.name, self._on_cpu)
        )

    def _site(self, place: Place, source: str = "") -> None:
        site = self._runtime.sites.declare(place.name, "jax", place.type, source or place.source)
        self._sites[place] = site
        self._program.sites[site] = None

    def _line(self, eqn: JaxprEqn, around: _Around) -> str:
        """An equation inside `jnp.where` has no frame of the user's, but its caller has."""
        for candidate in (eqn, *reversed(around.callers)):
            for file, line in compat.user_lines(candidate.source_info.traceback):
                if not self._library.holds(file):
                    return f"{file}:{line}"
        return ""

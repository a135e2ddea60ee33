"""Gives each tap of a program its site and its index, and drops the taps no probe may need."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.analyze import reductions
from debug_agent.adapters.jax.analyze.attention import Logits, find_attention
from debug_agent.adapters.jax.analyze.lineage import place_of
from debug_agent.adapters.jax.analyze.losses import SCALE, Trail
from debug_agent.adapters.jax.analyze.parameters import Parameter, Parameters
from debug_agent.adapters.jax.analyze.scopes import Dataflow, Scopes
from debug_agent.adapters.jax.analyze.shards import ManualSharding, ShardMap
from debug_agent.adapters.jax.analyze.survey import Survey
from debug_agent.adapters.jax.lower.abilities import Abilities, op_selectors, planned
from debug_agent.adapters.jax.lower.program import Point, Program
from debug_agent.adapters.jax.trace.jaxprs import beside, bodies, with_bodies, with_equations
from debug_agent.adapters.jax.trace.marks import MARKS
from debug_agent.adapters.jax.trace.name_stack import Position, ScopeEntry
from debug_agent.adapters.jax.trace.taps import NOTE, Tap, Visit, sink_p, with_last
from debug_agent.adapters.jax.trace.values import is_readable
from debug_agent.adapters.sdk import Library, Site, Sites, Steps
from debug_agent.diagnosis.nonfinite.origin import GRAD_SCALE, LOSS

WHILE_TRIPS = 128


class _Enclosing(NamedTuple):
    """The calls, loops and `shard_map`s around a jaxpr."""

    callers: tuple[JaxprEqn, ...] = ()
    trips: int = 1
    maps: tuple[ShardMap, ...] = ()

    def inside(self, flow: Dataflow, index: int) -> "_Enclosing":
        eqn, maps = flow.jaxpr.eqns[index], self.maps
        if eqn.primitive.name == "shard_map":
            maps += (ShardMap.of(eqn, flow.own_values(index)),)
        trips = {"scan": eqn.params.get("length", 1), "while": WHILE_TRIPS}
        return _Enclosing((*self.callers, eqn), self.trips * trips.get(eqn.primitive.name, 1), maps)


class Arming:
    """Rewrites a jaxpr so that each sink has an `index` into `program.points`, not a `tap`."""

    def __init__(
        self, sites: Sites, steps: Steps, program: Program, library: Library, parameters: Parameters
    ) -> None:
        self.losses: dict[Var, Trail] = {}
        """The values that are differentiated, and their loss scales."""
        self._parameters = parameters
        self._all_sites = sites
        self._abilities = Abilities(steps, program.on_cpu, program.portable)
        self._program = program
        self._library = library
        self._scopes = Scopes()
        self._sites: dict[ScopeEntry, Site] = {}
        self._ordinals: Counter[tuple[ScopeEntry, str]] = Counter()

    def run(self, jaxpr: Jaxpr, found: Survey) -> Jaxpr:
        self._program.op_selectors = op_selectors(self._all_sites.probes)
        for entry in found.entries:
            if entry.kind == "module":
                self._site(entry)
        parameters = self._parameters.by_argument.values()
        if not jaxpr.eqns:
            return jaxpr
        first, last = jaxpr.eqns[0], jaxpr.eqns[-1]
        before = [
            e for p in parameters for e in self._parameter(p, p.kind, "forward", p.old, first)
        ]
        armed = self._rewrite(Dataflow(jaxpr, found.start, set(), set()), _Enclosing())
        after = [e for p in parameters if p.new is not None for e in self._updated(p, last)]
        self._program.partly_tied = self._parameters.untied() if found.differentiates else set()
        return with_equations(armed, [*before, *armed.eqns, *after])

    def _rewrite(self, flow: Dataflow, around: _Enclosing) -> Jaxpr:
        boundaries, eqns = self._scopes.find(flow), []
        attention = find_attention(flow.jaxpr)
        for index, eqn in enumerate(flow.jaxpr.eqns):
            position = flow.positions[index]
            for entry in position.entry.chain():
                if entry not in self._sites:
                    self._site(entry, entry.source or self._line(eqn, around))
            for scope, tap, var in boundaries.pop(0, ()):
                eqns += self._arm(self._sites[scope], tap, var, eqn, around)
            if index in attention and position.phase == "forward":
                eqns += self._logits(attention[index], position.entry, eqn, around)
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

    def _traced(self, eqn: JaxprEqn, position: Position, around: _Enclosing) -> list[JaxprEqn]:
        tap: Tap = eqn.params["tap"]
        if tap.tensor in MARKS:
            return self._marked(eqn, position, around)
        if tap.phase == "forward" and position.phase == "recompute":
            tap = replace(tap, phase="recompute")
        site = tap.visit.site or self._sites.get(position.entry)
        return [] if site is None else self._arm(site, tap, eqn.invars[0], eqn, around)

    def _marked(self, eqn: JaxprEqn, position: Position, around: _Enclosing) -> list[JaxprEqn]:
        place, sinks = place_of(around.callers, eqn), []
        if (parameter := self._parameters.gradients.get(place)) is not None:
            for kind in ("weight_grad", "unclipped_grad"):
                sinks += self._parameter(parameter, kind, "backward", eqn.invars[0], eqn, around)
            return sinks
        for key, var in zip(
            (LOSS, GRAD_SCALE), self._parameters.losses.get(place, ()), strict=False
        ):
            if isinstance(var, Var):
                self.losses[var] = Trail(self._line(eqn, around)) if key == LOSS else SCALE
            if var is not None:
                root = self._sites[position.entry.chain()[0]]
                sinks += self._arm(root, Tap(Visit(), NOTE, key), var, eqn, around)
        return sinks

    def _updated(self, parameter: Parameter, eqn: JaxprEqn) -> Iterator[JaxprEqn]:
        """The taps on a parameter's optimizer state, its new value and its update."""
        if parameter.kind == "weight":
            for name, var in parameter.state:
                state = replace(parameter, path=f"{parameter.path}.{name}")
                yield from self._parameter(state, "optimizer_state", "backward", var, eqn)
        yield from self._parameter(parameter, parameter.kind, "backward", parameter.new, eqn)
        if parameter.kind == "weight":
            change = Var(parameter.new.aval)
            if sinks := self._parameter(parameter, "update", "backward", change, eqn):
                yield beside(eqn, primitives.sub_p, [parameter.new, parameter.old], [change])
                yield from sinks

    def _parameter(
        self,
        parameter: Parameter,
        tensor: str,
        phase: str,
        var: Any,
        eqn: JaxprEqn,
        around: _Enclosing | None = None,
    ) -> list[JaxprEqn]:
        """Each probe gets the tensor once, at the innermost of its sites that holds it."""
        self._program.tied.add(tensor)
        axis = parameter.layer_axis if var.aval.ndim == parameter.old.aval.ndim else None
        tap, sinks = Tap(Visit(), tensor, "", phase, is_replaced=parameter.new is not None), []
        for entry, path in parameter.holders():
            if entry not in self._sites:
                self._site(entry)
            site = self._sites[entry]
            sinks += self._arm(
                site, replace(tap, path=path), var, eqn, around or _Enclosing(), axis
            )
            tap = replace(tap, nearer=(*tap.nearer, site))
        return sinks

    def _logits(
        self, logits: Logits, inside: ScopeEntry, eqn: JaxprEqn, around: _Enclosing
    ) -> list[JaxprEqn]:
        """Each probe gets the logits once, at its innermost module; at a scope if there is none."""
        self._program.tied.add(reductions.LOGITS)
        entries = [entry for entry in inside.chain() if entry.kind == "module"] or inside.chain()
        order = with_last((), logits.var.aval.ndim, logits.key_axis)
        tap, sinks = Tap(Visit(), reductions.LOGITS, "", order=order), []
        computing, var = logits.for_tap(eqn)
        for site in dict.fromkeys(self._sites[entry] for entry in reversed(entries)):
            sinks += self._arm(site, tap, var, eqn, around)
            tap = replace(tap, nearer=(*tap.nearer, site))
        return [*computing, *sinks] if sinks else []

    def _peaks(
        self, site: Site, output: Tap, var: Any, eqn: JaxprEqn, around: _Enclosing
    ) -> list[JaxprEqn]:
        aval = var.aval
        if site.enclosing or not (aval.ndim and aval.size):
            return []
        if not jnp.issubdtype(aval.dtype, jnp.floating) or aval.dtype.itemsize == 1:
            return []
        order = with_last(output.order, aval.ndim, output.unit_axis)
        tap = Tap(Visit(), reductions.PEAKS, output.path, order=order)
        return self._arm(site, tap, var, eqn, around)

    def _op(self, eqn: JaxprEqn, position: Position, around: _Enclosing) -> list[JaxprEqn]:
        enclosing, op = self._sites.get(position.entry), eqn.primitive.name
        if enclosing is None or position.phase == "recompute":
            return []
        if not op_selectors(enclosing.probes):
            return []
        ordinal = self._ordinals[position.entry, op]
        self._ordinals[position.entry, op] += 1
        site = self._all_sites.declare_op(enclosing, "jax", op, ordinal, self._line(eqn, around))
        visit, results = Visit(), [var for var in eqn.outvars if is_readable(var.aval)]
        tensor = "output" if position.phase == "forward" else "grad"
        sinks = []
        for number, var in enumerate(results if planned(site.probes) else ()):
            path = str(number) if len(results) > 1 else ""
            sinks += self._arm(site, Tap(visit, tensor, path, position.phase), var, eqn, around)
        return sinks

    def _arm(
        self,
        site: Site,
        tap: Tap,
        var: Any,
        eqn: JaxprEqn,
        around: _Enclosing,
        layer_axis: int | None = None,
    ) -> list[JaxprEqn]:
        """The equations that tap `var`; none if no probe may need them. `eqn` is their source."""
        program, is_output = self._program, (tap.tensor, tap.phase) == ("output", "forward")
        program.sites[site] = None
        peaks = self._peaks(site, tap, var, eqn, around) if is_output else []
        if not (abilities := self._abilities.of(site, tap)):
            program.unarmed.append((site, tap))
            return peaks
        manual = ManualSharding.infer(var, around.maps) if around.maps else None
        aval, layers = var.aval, 1
        params: dict[str, Any] = {
            "index": len(program.points),
            "order": tap.order,
            "abilities": abilities,
        }
        if tap.tensor in (*reductions.KINDS, NOTE):
            params["reduction"] = tap.tensor
        if layer_axis is not None and manual is None:
            shape, params["layer_axis"] = list(aval.shape), layer_axis
            layers = shape.pop(layer_axis)
            aval = compat.plain_aval(shape, aval.dtype)
        line = self._line(eqn, around) if tap.tensor == NOTE else ""
        program.points.append(Point(site, tap, aval, abilities, manual, line))
        program.readings += around.trips * layers
        return [beside(eqn, sink_p, [var], [], **params), *peaks]

    def _site(self, entry: ScopeEntry, source: str = "") -> None:
        site = self._all_sites.declare(entry.name, "jax", entry.type, source or entry.source)
        self._sites[entry] = site
        self._program.sites[site] = None

    def _line(self, eqn: JaxprEqn, around: _Enclosing) -> str:
        """An equation inside `jnp.where` has no frame of the user's, but its caller has."""
        for candidate in (eqn, *reversed(around.callers)):
            for file, line in compat.user_lines(candidate.source_info.traceback):
                if not self._library.holds(file):
                    return f"{file}:{line}"
        return ""

"""Scans a jaxpr before lowering: which scopes it has, and whether it has a backward pass."""

from dataclasses import dataclass, field

from jax.extend.core import Jaxpr

from debug_agent.adapters.jax.trace.jaxprs import bodies
from debug_agent.adapters.jax.trace.name_stack import Position, ScopeEntry
from debug_agent.adapters.jax.trace.taps import TAP, sink_p


@dataclass
class Survey:
    start: Position
    entries: dict[ScopeEntry, None] = field(default_factory=dict)
    """The instrumented functions, modules and scopes that hold an equation, in program order."""
    differentiates: bool = False
    out_of_reach: set[str] = field(default_factory=set)
    """Primitives with taps in a body that we cannot rewrite."""

    def add(self, jaxpr: Jaxpr, outer: Position) -> None:
        for eqn in jaxpr.eqns:
            position = outer.advance(eqn.source_info.name_stack)
            if position.entry not in self.entries:
                self.entries.update(dict.fromkeys(position.entry.chain()))
            self.differentiates |= position.phase != "forward"
            inner = bodies(eqn)
            for body in inner:
                self.add(body, position)
            if TAP in eqn.effects and not inner and eqn.primitive is not sink_p:
                self.out_of_reach.add(eqn.primitive.name)


def survey(jaxpr: Jaxpr, phase: str) -> Survey:
    found = Survey(Position(ScopeEntry(), phase))
    found.add(jaxpr, found.start)
    return found

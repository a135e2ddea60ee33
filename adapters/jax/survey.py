"""A first look at a program that is about to be lowered."""

from dataclasses import dataclass, field

from jax.extend.core import Jaxpr

from debug_agent.adapters.jax.jaxprs import bodies
from debug_agent.adapters.jax.places import Place, Position
from debug_agent.adapters.jax.taps import TAP, sink_p


@dataclass
class Survey:
    start: Position
    places: dict[Place, None] = field(default_factory=dict)
    """The instrumented functions, modules and scopes that hold an equation, in program order."""
    differentiates: bool = False
    out_of_reach: set[str] = field(default_factory=set)
    """Primitives that hold taps, and that we do not see through."""

    def add(self, jaxpr: Jaxpr, outer: Position) -> None:
        for eqn in jaxpr.eqns:
            position = outer.advance(eqn.source_info.name_stack)
            if position.place not in self.places:
                self.places.update(dict.fromkeys(position.place.chain()))
            self.differentiates |= position.phase != "forward"
            inner = bodies(eqn)
            for body in inner:
                self.add(body, position)
            if TAP in eqn.effects and not inner and eqn.primitive is not sink_p:
                self.out_of_reach.add(eqn.primitive.name)


def survey(jaxpr: Jaxpr, phase: str) -> Survey:
    found = Survey(Position(Place(), phase))
    found.add(jaxpr, found.start)
    return found

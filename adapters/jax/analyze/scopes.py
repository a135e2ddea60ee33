"""Infers the inputs, outputs and gradients of named scopes, which tracing does not reveal.

The jaxpr is already differentiated. An output is a value that forward equations outside the scope
use; its gradient is a cotangent of the same shape that enters the scope's backward equations.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.trace.jaxprs import shape_of
from debug_agent.adapters.jax.trace.name_stack import Position, ScopeEntry
from debug_agent.adapters.jax.trace.taps import Tap, Visit, sink_p
from debug_agent.adapters.jax.trace.values import is_readable

Found = tuple[ScopeEntry, Tap, Var]


@dataclass
class Dataflow:
    """How values move between the equations of one jaxpr."""

    jaxpr: Jaxpr
    outer: Position
    cotangents: set[Var]
    """Initially the inputs that are cotangents; the results of backward equations are added."""
    residuals: set[int]
    """The positions of the outputs that only the backward pass wants."""
    positions: list[Position] = field(init=False)
    users: defaultdict[Var, list[int]] = field(init=False)

    def __post_init__(self) -> None:
        self.positions = [self.outer.advance(e.source_info.name_stack) for e in self.jaxpr.eqns]
        self.users = defaultdict(list)
        self.results = {
            var
            for i, var in enumerate(self.jaxpr.outvars)
            if isinstance(var, Var) and i not in self.residuals
        }
        for index, eqn in enumerate(self.jaxpr.eqns):
            if self.positions[index].phase == "backward":
                self.cotangents.update(eqn.outvars)
            for var in _variables(eqn) if eqn.primitive is not sink_p else ():
                self.users[var].append(index)

    def into(self, index: int, body: Jaxpr) -> "Dataflow":
        eqn, position = self.jaxpr.eqns[index], self.positions[index]
        pairs = zip(reversed(eqn.invars), reversed(body.invars), strict=False)
        cotangents = {inner for x, inner in pairs if isinstance(x, Var) and x in self.cotangents}
        carried = len(eqn.outvars) * (eqn.primitive.name == "while")
        if eqn.primitive.name == "scan":
            carried = compat.scan_sizes(eqn.params)[1]
        wanted = {i for i, var in enumerate(eqn.outvars) if i < carried or self.escapes(var, set())}
        residuals = set(range(len(eqn.outvars))) - wanted if wanted else set()
        return Dataflow(body, position, cotangents, residuals)

    def own_values(self, index: int) -> list[bool]:
        """For each input, then each output, of an equation: True unless it is a residual."""
        eqn = self.jaxpr.eqns[index]
        if self.positions[index].phase == "forward":
            return [True] * len(eqn.invars) + [self.escapes(var, set()) for var in eqn.outvars]
        inputs = [isinstance(atom, Var) and atom in self.cotangents for atom in eqn.invars]
        return inputs + [True] * len(eqn.outvars)

    def escapes(self, var: Var, members: set[int]) -> bool:
        """Whether the forward pass uses `var` outside the equations `members`."""
        users = (i for i in self.users.get(var, ()) if i not in members)
        return var in self.results or any(self.positions[i].phase == "forward" for i in users)


class Scopes:
    """Finds the scope taps of one program. Pass its jaxprs to `find` in program order."""

    def __init__(self) -> None:
        self._visits: defaultdict[ScopeEntry, Visit] = defaultdict(Visit)
        self._outputs: dict[ScopeEntry, list[Any]] = {}

    def find(self, flow: Dataflow) -> defaultdict[int, list[Found]]:
        """The taps to insert, by the index of the equation that they precede."""
        groups: defaultdict[tuple[ScopeEntry, str], list[int]] = defaultdict(list)
        already_open = set(flow.outer.entry.chain())
        for index, (entry, phase, forward_depth) in enumerate(flow.positions):
            for depth, scope in enumerate(entry.chain()):
                if scope.kind == "scope" and scope not in already_open:
                    groups[scope, phase if depth >= forward_depth else "forward"].append(index)
        found: defaultdict[int, list[Found]] = defaultdict(list)
        for (scope, phase), members in groups.items():
            if phase == "forward":
                found[members[0]] += self._inputs(flow, scope, members)
                found[members[-1] + 1][:0] = self._results(flow, scope, members)
            elif phase == "backward":
                for index, gradient in self._gradients(flow, scope, members):
                    found[index].append(gradient)
        return found

    def _inputs(self, flow: Dataflow, scope: ScopeEntry, members: list[int]) -> list[Found]:
        # Values computed after the scope starts are inputs of a later pass through the scope.
        later = {var for eqn in flow.jaxpr.eqns[members[0] :] for var in eqn.outvars}
        used = (var for i in members for var in _variables(flow.jaxpr.eqns[i]))
        inputs = [var for var in dict.fromkeys(used) if var not in later]
        return self._taps(scope, "input", inputs, {0: "start"})

    def _results(self, flow: Dataflow, scope: ScopeEntry, members: list[int]) -> list[Found]:
        inside = set(members)
        made = [v for i in members for v in flow.jaxpr.eqns[i].outvars if is_readable(v.aval)]
        outputs = [var for var in made if flow.escapes(var, inside)]
        if outputs:
            self._outputs[scope] = [shape_of(var) for var in outputs]
        return self._taps(scope, "output", outputs, {len(outputs) - 1: "end"})

    def _gradients(
        self, flow: Dataflow, scope: ScopeEntry, members: list[int]
    ) -> list[tuple[int, Found]]:
        made = {var for i in members for var in flow.jaxpr.eqns[i].outvars}
        entering: dict[Var, int] = {}
        for index in members:
            eqn = flow.jaxpr.eqns[index]
            # `add_any` joins the gradient of the scope's input with one from elsewhere.
            for var in _variables(eqn) if eqn.primitive.name != "add_any" else ():
                if var in flow.cotangents and var not in made:
                    entering.setdefault(var, index)
        shapes = self._outputs.get(scope) or [shape_of(var) for var in list(entering)[:1]]
        found = []
        for number in reversed(range(len(shapes))):
            if match := next((var for var in entering if shape_of(var) == shapes[number]), None):
                tap = Tap(self._visits[scope], "grad", _path(number, shapes), "backward")
                found.append((entering.pop(match), (scope, tap, match)))
        return found

    def _taps(
        self, scope: ScopeEntry, tensor: str, values: list[Var], edges: dict[int, str]
    ) -> list[Found]:
        return [
            (scope, Tap(self._visits[scope], tensor, _path(i, values), edge=edges.get(i, "")), var)
            for i, var in enumerate(values)
        ]


def _variables(eqn: JaxprEqn) -> list[Any]:
    return [atom for atom in eqn.invars if isinstance(atom, Var) and is_readable(atom.aval)]


def _path(number: int, values: Sequence[object]) -> str:
    return str(number) if len(values) > 1 else ""

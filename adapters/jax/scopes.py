"""Finds what goes into and comes out of named scopes, which tracing gives us no view of.

The program has been differentiated already. So an output is a value that forward equations outside
the scope use, and its gradient is a cotangent of its shape that enters the scope's backward ones.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.jaxprs import shape_of
from debug_agent.adapters.jax.places import Place, Position
from debug_agent.adapters.jax.taps import Tap, Visit, sink_p
from debug_agent.adapters.jax.values import is_readable

Found = tuple[Place, Tap, Var]


@dataclass
class Flow:
    """How values move between the equations of one jaxpr."""

    jaxpr: Jaxpr
    outer: Position
    cotangents: set[Var]
    """Starts as the inputs that are cotangents."""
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

    def into(self, index: int, body: Jaxpr) -> "Flow":
        eqn, position = self.jaxpr.eqns[index], self.positions[index]
        pairs = zip(reversed(eqn.invars), reversed(body.invars), strict=False)
        cotangents = {inner for x, inner in pairs if isinstance(x, Var) and x in self.cotangents}
        carried = len(eqn.outvars) * (eqn.primitive.name == "while")
        if eqn.primitive.name == "scan":
            carried = compat.scan_sizes(eqn.params)[1]
        wanted = {i for i, var in enumerate(eqn.outvars) if i < carried or self.leaves(var, set())}
        residuals = set(range(len(eqn.outvars))) - wanted if wanted else set()
        return Flow(body, position, cotangents, residuals)

    def own_values(self, index: int) -> list[bool]:
        """For each input, then each output, of an equation: whether it is no residual."""
        eqn = self.jaxpr.eqns[index]
        if self.positions[index].phase == "forward":
            return [True] * len(eqn.invars) + [self.leaves(var, set()) for var in eqn.outvars]
        inputs = [isinstance(atom, Var) and atom in self.cotangents for atom in eqn.invars]
        return inputs + [True] * len(eqn.outvars)

    def leaves(self, var: Var, members: set[int]) -> bool:
        """Whether the forward pass uses `var` outside the equations `members`."""
        users = (i for i in self.users.get(var, ()) if i not in members)
        return var in self.results or any(self.positions[i].phase == "forward" for i in users)


class Scopes:
    """For one program, whose jaxprs it must be shown in program order."""

    def __init__(self) -> None:
        self._visits: defaultdict[Place, Visit] = defaultdict(Visit)
        self._outputs: dict[Place, list[Any]] = {}

    def find(self, flow: Flow) -> defaultdict[int, list[Found]]:
        """The taps that belong before each equation, or after the last."""
        groups: defaultdict[tuple[Place, str], list[int]] = defaultdict(list)
        already_open = set(flow.outer.place.chain())
        for index, (place, phase, turned) in enumerate(flow.positions):
            for depth, scope in enumerate(place.chain()):
                if scope.kind == "scope" and scope not in already_open:
                    groups[scope, phase if depth >= turned else "forward"].append(index)
        found: defaultdict[int, list[Found]] = defaultdict(list)
        for (scope, phase), members in groups.items():
            if phase == "forward":
                found[members[0]] += self._inputs(flow, scope, members)
                found[members[-1] + 1][:0] = self._results(flow, scope, members)
            elif phase == "backward":
                for index, gradient in self._gradients(flow, scope, members):
                    found[index].append(gradient)
        return found

    def _inputs(self, flow: Flow, scope: Place, members: list[int]) -> list[Found]:
        # Those that are not there yet when the scope starts belong to another pass through it.
        later = {var for eqn in flow.jaxpr.eqns[members[0] :] for var in eqn.outvars}
        used = (var for i in members for var in _variables(flow.jaxpr.eqns[i]))
        inputs = [var for var in dict.fromkeys(used) if var not in later]
        return self._taps(scope, "input", inputs, {0: "start"})

    def _results(self, flow: Flow, scope: Place, members: list[int]) -> list[Found]:
        inside = set(members)
        made = [v for i in members for v in flow.jaxpr.eqns[i].outvars if is_readable(v.aval)]
        outputs = [var for var in made if flow.leaves(var, inside)]
        if outputs:
            self._outputs[scope] = [shape_of(var) for var in outputs]
        return self._taps(scope, "output", outputs, {len(outputs) - 1: "end"})

    def _gradients(self, flow: Flow, scope: Place, members: list[int]) -> list[tuple[int, Found]]:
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
        self, scope: Place, tensor: str, values: list[Var], edges: dict[int, str]
    ) -> list[Found]:
        return [
            (scope, Tap(self._visits[scope], tensor, _path(i, values), edge=edges.get(i, "")), var)
            for i, var in enumerate(values)
        ]


def _variables(eqn: JaxprEqn) -> list[Any]:
    return [atom for atom in eqn.invars if isinstance(atom, Var) and is_readable(atom.aval)]


def _path(number: int, values: Sequence[object]) -> str:
    return str(number) if len(values) > 1 else ""

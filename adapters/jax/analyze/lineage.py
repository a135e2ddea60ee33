"""Follows each argument of a program through the operations that do not mix its elements.

Those are casts, copies, slices and arithmetic between arrays of one shape. They lead from a
parameter to the module that uses it, and to the result that replaces it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.trace.jaxprs import bodies
from debug_agent.adapters.jax.trace.marks import MARKS
from debug_agent.adapters.jax.trace.name_stack import Position, ScopeEntry, is_differentiated
from debug_agent.adapters.jax.trace.taps import Tap, sink_p

MAX_ANCESTORS = 8

_RESHAPING = {"reshape", "slice", "dynamic_slice", "all_gather", "split", "unstack"}
_COPYING = {"convert_element_type", "transpose", "sharding_constraint", "reshard", "stop_gradient"}
_MIXING = {"dot_general", "conv_general_dilated", "gather"}


class Descent(NamedTuple):
    """How a value comes from an argument."""

    distance: int
    """How many operations have computed with it."""
    axes: tuple[int, ...]
    """The argument's dimension behind each of the value's; empty once a reshape has mixed them."""
    layer_axis: int | None = None
    """The argument's dimension that a `scan` has sliced."""


Ancestors = dict[int, Descent]
"""The arguments that a value comes from, by their positions."""

Place = tuple[int, ...]
"""Identifies an equation. One jaxpr can be called from several places, so the callers count."""


class Mark(NamedTuple):
    tap: Tap
    place: Place
    entry: ScopeEntry
    value: Any
    ancestors: Ancestors
    is_differentiated: bool
    factors: list[tuple[Any, Ancestors]]
    """If the value is a product, its two factors."""


def place_of(callers: Iterable[JaxprEqn], eqn: JaxprEqn) -> Place:
    return *map(id, callers), id(eqn)


def nearest(ancestors: Ancestors) -> int | None:
    return min(ancestors, key=lambda argument: ancestors[argument].distance, default=None)


class Lineage:
    def __init__(self, jaxpr: Jaxpr, start: Position) -> None:
        self.marks: list[Mark] = []
        """In program order."""
        self.uses_float16 = False
        given = [{i: Descent(0, tuple(range(len(_shape(v)))))} for i, v in enumerate(jaxpr.invars)]
        self.results = self._follow(jaxpr, given, start, (), False)

    def _follow(
        self,
        jaxpr: Jaxpr,
        given: Sequence[Ancestors],
        outer: Position,
        callers: tuple[JaxprEqn, ...],
        under_grad: bool,
    ) -> list[Ancestors]:
        known: dict[Any, Ancestors] = dict(zip(jaxpr.invars, given, strict=True))
        products: dict[Any, list[tuple[Any, Ancestors]]] = {}

        def read(atom: Any) -> Ancestors:
            return known.get(atom, {}) if isinstance(atom, Var) else {}

        for eqn in jaxpr.eqns:
            position, inputs = outer.advance(eqn.source_info.name_stack), [*map(read, eqn.invars)]
            if position.phase != "forward":  # or a gradient could be mistaken for a new weight
                continue
            inside = under_grad or is_differentiated(eqn.source_info.name_stack)
            if eqn.primitive is sink_p:
                if (tap := eqn.params["tap"]).tensor in MARKS:
                    value, place = eqn.invars[0], place_of(callers, eqn)
                    factors = products.get(value, []) if isinstance(value, Var) else []
                    mark = Mark(tap, place, position.entry, value, inputs[0], inside, factors)
                    self.marks.append(mark)
            elif inner := bodies(eqn):
                context = position, (*callers, eqn), inside
                results = [self._follow(b, _passed(eqn, b, inputs), *context) for b in inner]
                if eqn.primitive.name == "cond":
                    results = [[_merged(each, 1) for each in zip(*results, strict=True)]]
                known.update(zip(eqn.outvars, results[-1], strict=True))
            else:
                if any(inputs):
                    known.update((var, _through(eqn, inputs, var)) for var in eqn.outvars)
                self.uses_float16 |= any(map(_is_float16, eqn.outvars))
                if eqn.primitive.name == "mul":
                    products[eqn.outvars[0]] = list(zip(eqn.invars, inputs, strict=True))
        return [*map(read, jaxpr.outvars)]


def _passed(eqn: JaxprEqn, body: Jaxpr, inputs: list[Ancestors]) -> list[Ancestors]:
    """What a body's arguments descend from."""
    if eqn.primitive.name == "scan":
        whole = sum(compat.scan_sizes(eqn.params))
        return inputs[:whole] + [{i: _layer(d) for i, d in xs.items()} for xs in inputs[whole:]]
    if eqn.primitive.name == "while" and body is bodies(eqn)[0]:
        tests, steps = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        return inputs[:tests] + inputs[tests + steps :]
    return inputs[len(inputs) - len(body.invars) :]


def _layer(stacked: Descent) -> Descent:
    first = stacked.axes[0] if stacked.axes and stacked.layer_axis is None else stacked.layer_axis
    return Descent(stacked.distance, stacked.axes[1:], first)


def _through(eqn: JaxprEqn, inputs: list[Ancestors], result: Any) -> Ancestors:
    name = eqn.primitive.name
    if name == "broadcast_in_dim" and result.aval.size == math.prod(_shape(eqn.invars[0])):
        return {i: d._replace(axes=()) for i, d in inputs[0].items()}
    if name in _RESHAPING:
        keeps_axes = len(_shape(result)) == len(_shape(eqn.invars[0])) and name != "reshape"
        return {i: d if keeps_axes else d._replace(axes=()) for i, d in inputs[0].items()}
    if name in ("transpose", "squeeze"):
        rank, dropped = len(_shape(eqn.invars[0])), eqn.params.get("dimensions", ())
        order = eqn.params.get("permutation") or [a for a in range(rank) if a not in dropped]
        return {
            i: d._replace(axes=tuple(d.axes[a] for a in order) if len(d.axes) == rank else ())
            for i, d in inputs[0].items()
        }
    alike = (a for x, a in zip(eqn.invars, inputs, strict=True) if _shape(x) == _shape(result))
    return {} if name in _MIXING else _merged(alike, name not in _COPYING)


def _merged(several: Iterable[Ancestors], further: int) -> Ancestors:
    merged: Ancestors = {}
    pairs = (pair for ancestors in several for pair in ancestors.items())
    for argument, descent in sorted(pairs, key=lambda pair: pair[1].distance)[:MAX_ANCESTORS]:
        merged.setdefault(argument, descent._replace(distance=descent.distance + further))
    return merged


def _is_float16(atom: Any) -> bool:
    return str(getattr(atom.aval, "dtype", "")) == "float16"


def _shape(atom: Any) -> tuple[int, ...]:
    """Unlike `jaxprs.shape_of`, it accepts a value that has no shape, such as a token."""
    return getattr(atom.aval, "shape", ())

"""Finds attention in a jaxpr: a batched product, scaled and masked, that reaches a softmax.

That is what `jax.nn.dot_product_attention`, Flax, Equinox and hand-written attention all trace to.
The program computes these logits itself, so a tap only reads them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.analyze.reductions import masked_below
from debug_agent.adapters.jax.trace.jaxprs import beside, bodies, changed, shape_of
from debug_agent.adapters.sdk import attention

_MOVES = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy"}
_MOVES |= {"sharding_constraint", "reshard", "name", "reduce_precision"}
_SCALES = {"mul", "div", "tanh"}
_CALLS = {"jit", "closed_call", "custom_jvp_call"}
_IN_WHERE = {"select_n", "broadcast_in_dim", "convert_element_type", "transpose"}


@dataclass(frozen=True)
class Logits:
    """A value that comes from a batched product."""

    var: Any
    product: int
    """The index of the product's equation."""
    unmasked: Var
    """The value just before its first mask or bias."""
    since: tuple[tuple[JaxprEqn, Var], ...] = ()
    """The equations that moved or scaled it after `unmasked`, each with its logits operand."""
    fill: float = -math.inf
    """No masked position holds more than this; 0 if that is not known."""
    key_axis: int = -1

    def for_tap(self, eqn: JaxprEqn) -> tuple[list[JaxprEqn], Var]:
        """Returns the equations to add, and the logits: without biases, and very low if masked."""
        if self.fill <= masked_below(self.var.aval.dtype):
            return [], self.var
        eqns, plain = [], self.unmasked
        for step, operand in self.since:
            inputs = [plain if atom is operand else atom for atom in step.invars]
            eqns.append(changed(step, invars=inputs, outvars=[plain := Var(step.outvars[0].aval)]))
        body, result = compat.trace_isolated(_masked, [self.var.aval] * 2), Var(self.var.aval)
        call = beside(eqn, primitives.closed_call_p, [plain, self.var], [result], call_jaxpr=body)
        return [*eqns, call], result


def find_attention(jaxpr: Jaxpr) -> dict[int, Logits]:
    """The input of each softmax over logits, by the index of an equation of that softmax."""
    known: dict[Var, Logits] = {}
    shifted: dict[Var, Logits] = {}
    axes: dict[int, int] = {}
    found = {}
    for index, eqn in enumerate(jaxpr.eqns):
        name, given = eqn.primitive.name, [atom for atom in eqn.invars if isinstance(atom, Var)]
        if name == "dot_general":
            if _is_batched_product(eqn):
                known[eqn.outvars[0]] = Logits(eqn.outvars[0], index, eqn.outvars[0])
        elif name == "exp" and given and given[0] in shifted:
            found[index] = shifted[given[0]]
        elif (logits := next((known[var] for var in given if var in known), None)) is None:
            continue
        elif name == "reduce_max" and len(eqn.params["axes"]) == 1:
            axes[logits.product] = int(eqn.params["axes"][0])
        elif name == "sub" and logits.product in axes:
            shifted[eqn.outvars[0]] = replace(logits, key_axis=axes[logits.product])
        elif (axis := _axis_of_softmax(eqn)) is not None:
            found[index] = replace(logits, key_axis=axis)
        elif (after := _follow(logits, eqn)) is not None:
            known[after.var] = after
    return found


def _is_batched_product(eqn: JaxprEqn) -> bool:
    """A weight has no batch axis, so a router's logits are no such product."""
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    has_rows = all(len(shape_of(atom)) > len(summed) + len(batch) for atom in eqn.invars)
    result: Any = eqn.outvars[0].aval
    return bool(batch and has_rows and result.size and jnp.issubdtype(result.dtype, jnp.floating))


def _follow(logits: Logits, eqn: JaxprEqn) -> Logits | None:
    name = eqn.primitive.name
    result: Any = eqn.outvars[0] if eqn.outvars else None
    if result is None or getattr(result.aval, "size", None) != logits.var.aval.size:
        return None
    if not jnp.issubdtype(result.aval.dtype, jnp.floating):
        return None
    if name in _MOVES or name in _SCALES:
        if logits.unmasked is logits.var:
            return Logits(result, logits.product, result)
        since = *logits.since, (eqn, logits.var)
        return replace(logits, var=result, since=since, fill=logits.fill if name in _MOVES else 0)
    if name in ("add", "sub"):
        return replace(logits, var=result, fill=0)
    inside = {inner.primitive.name for inner in _equations(eqn)}
    if name != "select_n" and not ("select_n" in inside and inside <= _IN_WHERE):
        return None
    since = logits.since
    for body in bodies(eqn):  # under `vmap`, `jnp.where` may first transpose its operand
        held = body.invars[[atom is logits.var for atom in eqn.invars].index(True)]
        for inner in body.eqns:
            if inner.primitive.name in _MOVES and inner.invars[0] is held:
                since, held = (*since, (inner, held)), inner.outvars[0]
    constants = (atom.val for atom in eqn.invars if isinstance(atom, Literal))
    fill = min((float(value) for value in constants if not jnp.ndim(value)), default=0)
    return replace(logits, var=result, since=since, fill=max(logits.fill, fill))


def _axis_of_softmax(eqn: JaxprEqn) -> int | None:
    """The axis, if `eqn` calls a whole softmax, such as one with a custom derivative."""
    inside = {inner.primitive.name: inner for inner in _equations(eqn)}
    if not {"reduce_max", "exp", "div"} <= inside.keys() or "dot_general" in inside:
        return None
    largest = inside["reduce_max"]
    is_alike = shape_of(largest.invars[0]) in map(shape_of, eqn.invars)
    return int(largest.params["axes"][0]) if is_alike and len(largest.params["axes"]) == 1 else None


def _equations(call: JaxprEqn) -> Iterator[JaxprEqn]:
    for body in bodies(call) if call.primitive.name in _CALLS else ():
        for eqn in body.eqns:
            yield from _equations(eqn) if eqn.primitive.name in _CALLS else [eqn]


def _masked(plain: Any, given: Any) -> Any:
    is_hidden = (given - plain <= attention.MASKING_BIAS) | (given <= masked_below(given.dtype))
    return jnp.where(is_hidden, -math.inf, plain)

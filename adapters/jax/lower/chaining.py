"""Passes a launch's gate vector through every tap of a program, and through its loops and calls.

Each tap takes the vector from the previous tap. This data dependency gives the tap its gate, keeps
a device's taps in program order, and lets the program's end wait for all of them.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var, new_jaxpr_eqn, primitives
from jax.interpreters import mlir

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.lower.emit import Target, begin_p, finish_p, record_p
from debug_agent.adapters.jax.trace.jaxprs import (
    beside,
    bodies,
    changed,
    shape_of,
    with_bodies,
    with_equations,
)
from debug_agent.adapters.jax.trace.taps import TAP, sink_p


def chain_taps(jaxpr: Jaxpr, target: Target) -> Jaxpr:
    """Returns the program with the gate vector as its first argument, and maybe first output."""
    gate_vector = Var(compat.plain_aval([target.vector_words], jnp.int32))
    opened = Var(compat.plain_aval([target.words], jnp.int32))
    eqns, last = _chain(jaxpr, opened, target)
    params = {"target": target}
    eqns.insert(0, new_jaxpr_eqn([gate_vector], [opened], begin_p, params, set()))
    eqns.append(new_jaxpr_eqn([last], [], finish_p, params, {TAP}))
    info = jaxpr.debug_info
    if info.arg_names is not None:
        info = info._replace(arg_names=("debug_agent", *info.arg_names))
    outvars = [last] * target.has_output + list(jaxpr.outvars)
    if target.has_output and isinstance(info.result_paths, tuple):
        info = info._replace(result_paths=("debug_agent", *info.result_paths))
    invars = [gate_vector, *jaxpr.invars]
    return with_equations(jaxpr, eqns, invars=invars, outvars=outvars, debug_info=info)


def _chain(jaxpr: Jaxpr, gate_vector: Var, target: Target) -> tuple[list[JaxprEqn], Var]:
    eqns = []
    for eqn in jaxpr.eqns:
        if TAP not in eqn.effects or not (eqn.primitive is sink_p or bodies(eqn)):
            eqns.append(eqn)
            continue
        given, gate_vector = gate_vector, Var(gate_vector.aval)
        if eqn.primitive is sink_p:
            inputs = [given, *eqn.invars]
            primitive = _each_layer_p if "layer_axis" in eqn.params else record_p
            eqns.append(beside(eqn, primitive, inputs, [gate_vector], target=target, **eqn.params))
        else:
            eqns.append(_through(eqn, given, gate_vector, target))
    return eqns, gate_vector


def _body(jaxpr: Jaxpr, aval: Any, at: int, target: Target) -> Jaxpr:
    """Rewrites a body to take the gate vector as argument `at`, and return it first."""
    gate_vector = Var(aval)
    eqns, last = _chain(jaxpr, gate_vector, target)
    invars = [*jaxpr.invars[:at], gate_vector, *jaxpr.invars[at:]]
    return with_equations(jaxpr, eqns, invars=invars, outvars=[last, *jaxpr.outvars])


def _through(eqn: JaxprEqn, given: Var, result: Var, target: Target) -> JaxprEqn:
    name, old = eqn.primitive.name, eqn.params
    if name == "while":
        return _through_while(eqn, given, result, target)
    at = compat.scan_sizes(old)[0] if name == "scan" else 0
    eqn = with_bodies(eqn, [_body(body, given.aval, at, target) for body in bodies(eqn)])
    params, primitive = dict(eqn.params), eqn.primitive
    first: dict[str, object] = {}
    if name == "scan":
        params |= compat.one_more_carry(old)
    elif name == "cond":
        at = 1
    elif name == "jit":
        first = {"in_layouts": None, "out_layouts": None, "donated_invars": False}
        first |= {"in_shardings": compat.UNSPECIFIED, "out_shardings": compat.UNSPECIFIED}
    elif name == "shard_map":
        first = {"in_specs": jax.P(), "out_specs": jax.P()}
    elif name == "remat2" and isinstance(old["prevent_cse"], tuple):
        first = {"prevent_cse": False}
    elif name.startswith("custom_"):  # its derivative will not be needed any more
        primitive, params = primitives.closed_call_p, {"call_jaxpr": params["call_jaxpr"]}
    params |= {key: (value, *old[key]) for key, value in first.items()}
    invars = [*eqn.invars[:at], given, *eqn.invars[at:]]
    outvars = [result, *eqn.outvars]
    return changed(eqn, primitive=primitive, params=params, invars=invars, outvars=outvars)


def _through_while(eqn: JaxprEqn, given: Var, result: Var, target: Target) -> JaxprEqn:
    (test, step), sizes = bodies(eqn), (eqn.params["cond_nconsts"], eqn.params["body_nconsts"])
    plain = TAP not in test.effects and not shape_of(test.outvars[0])
    test = _body(test, given.aval, sizes[0], target)
    if plain:
        test = test.replace(outvars=test.outvars[1:])
    eqn = with_bodies(eqn, [test, _body(step, given.aval, sizes[1], target)])
    return changed(
        eqn,
        primitive=eqn.primitive if plain else _loop_p,
        invars=[*eqn.invars[: sum(sizes)], given, *eqn.invars[sum(sizes) :]],
        outvars=[result, *eqn.outvars],
    )


def _loop(
    *args: Any,
    cond_jaxpr: ClosedJaxpr,
    body_jaxpr: ClosedJaxpr,
    cond_nconsts: int,
    body_nconsts: int,
) -> Sequence[Any]:
    """Lowers a `while` whose condition has taps or is batched, by moving the test into the body."""
    for_test, for_step = args[:cond_nconsts], args[cond_nconsts : cond_nconsts + body_nconsts]

    def test(gate_vector: Any, *carry: Any) -> tuple[Any, ...]:
        return *compat.call(cond_jaxpr, *for_test, gate_vector, *carry), *carry

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        gate_vector, going, *old = state
        gate_vector, *new = compat.call(body_jaxpr, *for_step, gate_vector, *old)
        for i, value in enumerate(new if going.ndim else ()):
            mask = jax.lax.broadcast_in_dim(going, value.shape, tuple(range(going.ndim)))
            new[i] = jax.lax.select(mask, value, old[i])
        return test(gate_vector, *new)

    start = test(*args[cond_nconsts + body_nconsts :])
    gate_vector, _, *carry = jax.lax.while_loop(lambda state: jnp.any(state[1]), step, start)
    return [gate_vector, *carry]


def _each_layer(gate_vector: Any, stacked: Any, *, layer_axis: int, **params: Any) -> Any:
    """Lowers a tap on the stacked parameters of a `scan`, to one reading for each layer."""

    def record(layer: Any, gate_vector: Any) -> Any:
        piece = jax.lax.dynamic_index_in_dim(stacked, layer, layer_axis, keepdims=False)
        return record_p.bind(gate_vector, piece, **params)

    return jax.lax.fori_loop(0, stacked.shape[layer_axis], record, gate_vector)


_each_layer_p = Primitive("debug_agent_each_layer")
_each_layer_p.def_abstract_eval(lambda gate_vector, x, **_: gate_vector)
mlir.register_lowering(_each_layer_p, mlir.lower_fun(_each_layer, False), cacheable=False)

_loop_p = Primitive("debug_agent_while")
_loop_p.multiple_results = True
_loop_p.def_abstract_eval(lambda *_, body_jaxpr, **__: body_jaxpr.out_avals)
mlir.register_lowering(_loop_p, mlir.lower_fun(_loop), cacheable=False)

"""Reads and rebuilds the jaxprs inside an equation."""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var, new_jaxpr_eqn

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.trace.taps import TAP, sink_p

_BODIES = {
    "jit": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "call": ("call_jaxpr",),
    "eval_jaxpr": (compat.EVAL_JAXPR_BODY,),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}
"""The primitives that we see through, with the parameters that hold their bodies."""


def bodies(eqn: JaxprEqn) -> list[Jaxpr]:
    return [body.jaxpr if isinstance(body, ClosedJaxpr) else body for body in _held(eqn)]


def closed_bodies(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    return [body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ()) for body in _held(eqn)]


def _held(eqn: JaxprEqn) -> Iterable[Any]:
    held = (eqn.params[key] for key in _BODIES.get(eqn.primitive.name, ()))
    return (body for value in held for body in (value if isinstance(value, tuple) else [value]))


def changed(eqn: JaxprEqn, **fields: Any) -> JaxprEqn:
    new: JaxprEqn = eqn.replace(**fields)
    return new


def shape_of(atom: Any) -> tuple[int, ...]:
    return tuple(atom.aval.shape)


def with_bodies(eqn: JaxprEqn, new: Sequence[Jaxpr]) -> JaxprEqn:
    if all(a is b for a, b in zip(new, bodies(eqn), strict=True)):
        return eqn
    remaining = iter(new)

    def swap(old: Any) -> Any:
        if isinstance(old, tuple):
            return tuple(map(swap, old))
        body = next(remaining)
        return ClosedJaxpr(body, old.consts) if isinstance(old, ClosedJaxpr) else body

    params = eqn.params | {key: swap(eqn.params[key]) for key in _BODIES[eqn.primitive.name]}
    return changed(eqn, params=params, effects=_effects(eqn, new))


def with_equations(jaxpr: Jaxpr, eqns: list[JaxprEqn], **changes: Any) -> Jaxpr:
    if not changes and list(map(id, eqns)) == list(map(id, jaxpr.eqns)):
        return jaxpr
    if "invars" not in changes:
        changes["debug_info"] = jaxpr.debug_info
    rebuilt: Jaxpr = jaxpr.replace(eqns=eqns, effects=_effects(jaxpr, eqns), **changes)
    return rebuilt


def without_taps(jaxpr: Jaxpr, done: dict[object, JaxprEqn] | None = None) -> Jaxpr:
    """A body that several equations call stays one object, which JAX lowers to one function."""
    done, eqns = {} if done is None else done, []
    for eqn in jaxpr.eqns:
        if TAP in eqn.effects and (inner := bodies(eqn)):
            key = eqn.primitive, *map(id, _held(eqn))
            if key not in done:
                done[key] = with_bodies(eqn, [without_taps(body, done) for body in inner])
            new = {name: done[key].params[name] for name in _BODIES[eqn.primitive.name]}
            effects = _effects(eqn, bodies(done[key]))
            eqns.append(changed(eqn, params=eqn.params | new, effects=effects))
        elif eqn.primitive is not sink_p:
            eqns.append(eqn)
    return with_equations(jaxpr, eqns)


def beside(
    eqn: JaxprEqn,
    primitive: Primitive,
    inputs: Sequence[Any],
    outputs: Sequence[Var],
    **params: Any,
) -> JaxprEqn:
    """A new equation with the source and the context of `eqn`."""
    effects = set() if outputs else {TAP}
    new: JaxprEqn = new_jaxpr_eqn(
        list(inputs), list(outputs), primitive, params, effects, eqn.source_info, eqn.ctx
    )
    return new


def _effects(whole: JaxprEqn | Jaxpr, parts: Iterable[JaxprEqn | Jaxpr]) -> frozenset[Any]:
    ours = {TAP} if any(TAP in part.effects for part in parts) else set()
    return frozenset(whole.effects) - {TAP} | ours

"""Removes the weak taps whose values the program does not need, and the work behind them.

Otherwise a tap on a loss that `jax.grad` throws away would add the loss's all-reduce.
"""

from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.trace.jaxprs import beside, bodies, with_bodies, with_equations
from debug_agent.adapters.jax.trace.taps import hook_p, sink_p

_through_p = Primitive("debug_agent_through")
"""A sink disguised as an identity, so that dead code elimination removes it with its value."""


def prune(jaxpr: Jaxpr) -> Jaxpr:
    return _rewrite(compat.without_dead_code(_rewrite(jaxpr)))


def _rewrite(jaxpr: Jaxpr) -> Jaxpr:
    """Turns weak sinks into identities, or back. Drops hooks, since autodiff is over by now."""
    renamed: dict[Var, Any] = {}

    def read(atom: Any) -> Any:
        while isinstance(atom, Var) and atom in renamed:
            atom = renamed[atom]
        return atom

    eqns: list[JaxprEqn] = []
    for original in jaxpr.eqns:
        eqn, inputs = original, [read(atom) for atom in original.invars]
        if any(a is not b for a, b in zip(inputs, eqn.invars, strict=True)):
            eqn = eqn.replace(invars=inputs)
        if eqn.primitive is hook_p:
            renamed[eqn.outvars[0]] = inputs[0]
        elif eqn.primitive is _through_p:
            renamed[eqn.outvars[0]] = inputs[0]
            eqns.append(beside(eqn, sink_p, inputs, [], **eqn.params))
        elif eqn.primitive is sink_p and eqn.params["tap"].is_weak and isinstance(inputs[0], Var):
            result = Var(inputs[0].aval)
            renamed[inputs[0]] = result
            eqns.append(beside(eqn, _through_p, inputs, [result], **eqn.params))
        else:
            eqns.append(with_bodies(eqn, [_rewrite(body) for body in bodies(eqn)]))
    changes = {"outvars": [read(atom) for atom in jaxpr.outvars]} if renamed else {}
    return with_equations(jaxpr, eqns, **changes)

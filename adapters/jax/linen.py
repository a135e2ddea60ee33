"""Keeps taps from failing linen's `nn.scan`.

To find what a scan's body broadcasts, newer Flax traces it an extra time, removes dead code, and
raises if an input is still used. A tap would be such a use, so Flax is shown that trace without.
"""

import sys
from typing import Any

from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval

from debug_agent.adapters.jax.jaxprs import bodies, with_bodies, with_equations
from debug_agent.adapters.jax.taps import sink_p


class _PartialEval:
    """Stands in for that module in one file of Flax's."""

    def __getattr__(self, name: str) -> Any:
        return getattr(partial_eval, name)

    @staticmethod
    def dce_jaxpr(jaxpr: Jaxpr, *args: Any, **kwargs: Any) -> Any:
        return partial_eval.dce_jaxpr(_without_taps(jaxpr), *args, **kwargs)


def spare_scan() -> None:
    """Call it when making a tap. It is never undone, since JAX's caches keep traces with taps."""
    module: Any = sys.modules.get("flax.core.axes_scan")
    if getattr(module, "pe", None) is partial_eval:
        module.pe = _PartialEval()


def _without_taps(jaxpr: Jaxpr) -> Jaxpr:
    kept = (eqn for eqn in jaxpr.eqns if eqn.primitive is not sink_p)
    return with_equations(jaxpr, [with_bodies(e, [*map(_without_taps, bodies(e))]) for e in kept])

"""Keeps taps from failing linen's `nn.scan`.

To find what a scan's body broadcasts, newer Flax traces it an extra time, removes dead code, and
raises if an input is still used. A tap counts as a use, so taps are stripped from that trace.
"""

from typing import Any

from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.trace.jaxprs import without_taps
from debug_agent.adapters.sdk import Patches


class _PartialEval:
    """Replaces `partial_eval` inside `flax.core.axes_scan` only."""

    def __getattr__(self, name: str) -> Any:
        return getattr(partial_eval, name)

    @staticmethod
    def dce_jaxpr(jaxpr: Jaxpr, *args: Any, **kwargs: Any) -> Any:
        return partial_eval.dce_jaxpr(without_taps(jaxpr), *args, **kwargs)


def hide_taps_from_scan() -> None:
    """Call before adding a tap. The patch is never undone: JAX's caches keep traces with taps."""
    module, name = compat.flax_scan()
    if getattr(module, name, None) is partial_eval:
        Patches().replace(module, name, lambda _: _PartialEval())


def incompatibility() -> str:
    """What `status` should say if Flax has changed so that taps cannot be hidden."""
    module, name = compat.flax_scan()
    if hasattr(module, "scan") and not hasattr(module, name):
        return "incompatible: this Flax may refuse taps inside nn.scan"
    return ""

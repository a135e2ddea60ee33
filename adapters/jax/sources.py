"""Tells the program's own code from that of JAX and the libraries on it."""

import sys

from debug_agent.adapters.core.frames import Library


def library() -> Library:
    """Whose frames are skipped in search of the user's line."""
    return _imported("jax", "jaxlib", "flax", "equinox", "optax", "chex")


def is_own_function(description: str) -> bool:
    """For JAX's `name at file:line`. Flax and Equinox count, as they jit on the user's behalf."""
    return not _imported("jax", "optax", "chex").holds(description.partition(" at ")[2])


def is_ours(description: str) -> bool:
    return Library().holds(description.partition(" at ")[2])


def _imported(*names: str) -> Library:
    return Library(*(sys.modules[name] for name in names if name in sys.modules))

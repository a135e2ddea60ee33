"""Tells the program's own code from that of JAX and the libraries on it."""

import threading
from collections.abc import Iterator

from debug_agent.adapters import sdk
from debug_agent.adapters.sdk import Library, contextmanager

_JAX = Library("jax")
_JITS_FOR_ITSELF = Library("jax", "optax", "chex")
_LIBRARY = Library("jax", "jaxlib", "flax", "equinox", "optax", "chex")


class _Thread(threading.local):
    in_own_work = False


thread = _Thread()


@contextmanager
def own_work() -> Iterator[None]:
    """Inside this context, what the thread compiles gets no taps and no explanation."""
    thread.in_own_work = True
    try:
        yield
    finally:
        thread.in_own_work = False


def library() -> Library:
    """The packages whose frames are skipped when looking for the user's line."""
    return _LIBRARY


def is_own_function(description: str) -> bool:
    """Takes JAX's `name at file:line`. True for Flax and Equinox too: they jit for the user."""
    return not _JITS_FOR_ITSELF.holds(_file(description))


def is_jax_function(description: str) -> bool:
    """True for the jits that JAX makes itself, for each operation that runs outside `jit`."""
    return _JAX.holds(_file(description))


def is_ours(description: str) -> bool:
    return sdk.is_ours(_file(description))


def _file(description: str) -> str:
    name, _, place = description.partition(" at ")
    # Unlike other transforms, `checkify` and `pmap` do not take the wrapped function's name.
    is_transform = name == "checked_fun" or (name == "_fun" and "/pmap.py" in place)
    return "" if is_transform else place

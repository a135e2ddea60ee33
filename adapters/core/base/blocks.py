"""`with` blocks that clean up even if a signal handler raises as they begin or end.

Python runs handlers as a function starts and after a call. In `contextlib.contextmanager` that can
be between the generator's `yield` and the block. The generator then cleans up only when it is
collected, and until then the program runs with our settings, such as autograd turned off. `Block`
is native code, in which no handler runs.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import ParamSpec, TypeVar

from debug_agent.adapters.native._kernel import Block

P = ParamSpec("P")
T = TypeVar("T")


def contextmanager(function: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    """Like contextlib's. Change state inside the `try`, and restore it with one native call."""

    @wraps(function)
    def make(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        return Block(function(*args, **kwargs))

    return make


@contextmanager
def nested(contexts: Iterator[AbstractContextManager[object] | None]) -> Iterator[None]:
    """Enters all in order. An interrupted `ExitStack` would leave some of them open."""
    first = next(filter(None, contexts), None)
    with first or nullcontext(), nested(contexts) if first else nullcontext():
        yield

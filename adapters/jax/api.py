"""`instrument`. It imports nothing of JAX, so that a version we cannot probe still runs."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar, cast

from debug_agent.adapters.core.session import session

if TYPE_CHECKING:
    from debug_agent.adapters.jax.adapter import JaxAdapter

P = ParamSpec("P")
R = TypeVar("R")


def instrument(function: Callable[P, R]) -> Callable[P, R]:
    """Makes sites of the modules and named scopes that `function` runs.

    Write `jax.jit(instrument(train_step))`. The result behaves as `function` does, and in a process
    that is not attached it only calls it.
    """
    if not callable(function):
        raise TypeError(f"instrument takes a function, not a {type(function).__name__}")

    @functools.wraps(function, updated=())
    def instrumented(*args: P.args, **kwargs: P.kwargs) -> R:
        runtime = session.runtime
        adapter = None if runtime is None else runtime.frameworks.adapters.get("jax")
        if adapter is None:
            return function(*args, **kwargs)
        return cast("JaxAdapter", adapter).tracing.call(function, args, kwargs)

    return instrumented

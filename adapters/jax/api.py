"""`instrument`. This file does not import JAX, so programs on an unsupported version still run."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from debug_agent.adapters.sdk import current_adapter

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
        if (adapter := current_adapter("jax")) is None:
            return function(*args, **kwargs)
        result: R = adapter.tracing.call(function, args, kwargs)
        return result

    return instrumented

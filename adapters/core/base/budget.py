"""Bytes of `[queue] tensors` that are in use for as long as a copy of a tensor lives."""

from functools import partial
from operator import attrgetter

from debug_agent.adapters.native._kernel import Budget


class Lease:
    """Travels with a copy, and gives its bytes back when the last holder lets go."""

    def __init__(self, budget: Budget, size: int) -> None:
        self._give_back = partial(budget.give_back, size)

    @classmethod
    def take(cls, budget: Budget, size: int) -> "Lease | None":
        return cls(budget, size) if budget.take(size) else None

    # Runs no Python code: a signal handler could interrupt that, and its exception would be lost.
    __del__ = property(attrgetter("_give_back"))

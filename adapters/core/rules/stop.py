"""A rule's `stop`: the one way in which we end a program."""

import os
import signal
import time
from collections.abc import Callable

from debug_agent.adapters.core.base.guard import log

EXIT_CODE = 3


class StopRun(SystemExit):
    """Raised between two steps, on every rank. Uncaught, it ends the program with exit code 3."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(EXIT_CODE)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


class Stopper:
    def __init__(self, flush: Callable[[], object]) -> None:
        self._flush = flush
        self._wanted: tuple[int, str, float] | None = None

    def want(self, step: int, reason: str, within: float) -> None:
        """`step` is the first that must not run."""
        if self._wanted is None or step < self._wanted[0]:
            self._wanted = (step, reason, time.monotonic() + within)

    def before_step(self, step: int) -> None:
        if (wanted := self._wanted) is not None and step >= wanted[0]:
            self._wanted = None  # no SIGTERM for a program that catches this to save a checkpoint
            log.warning("debug-agent: stopping before step %d: %s", wanted[0], wanted[1])
            raise StopRun(wanted[1])

    def tick(self) -> None:
        """A rank that hangs, perhaps because the others have left, never reaches the step."""
        if (wanted := self._wanted) is not None and time.monotonic() >= wanted[2]:
            self._wanted = None
            log.warning(
                "debug-agent: step %d did not come in time; sending SIGTERM: %s", *wanted[:2]
            )
            self._flush()
            os.kill(os.getpid(), signal.SIGTERM)

"""A background thread that runs jobs in order."""

import itertools
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from debug_agent.adapters.core.base.guard import Guard


class Worker:
    """A daemon thread, started on first use: an executor's would hold up the program's exit.

    It uses only `SimpleQueue`, which is reentrant, and so safe to use from a signal handler.
    """

    def __init__(self, name: str, guard: Guard) -> None:
        self._guard = guard
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._submissions = itertools.count()
        self._done = 0

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)
        if next(self._submissions) == 0:
            self._thread.start()

    def drain(self, patience: float) -> bool:
        """Waits for the jobs submitted so far, unless one of them takes `patience` seconds."""
        if self._thread.ident in (None, threading.get_ident()):
            return True
        reached: SimpleQueue[bool] = SimpleQueue()
        self.submit(lambda: reached.put(True))
        while True:
            done = self._done
            try:
                return reached.get(timeout=patience)
            except Empty:
                if done == self._done:
                    return False

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            with self._guard:
                job()
            del job  # it may hold a tensor
            self._done += 1

"""A background thread that runs jobs in order."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from debug_agent.adapters.core.guard import Guard


class Worker:
    """A daemon thread, started on first use: an executor's would hold up the program's exit."""

    def __init__(self, name: str, guard: Guard) -> None:
        self._name = name
        self._guard = guard
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._done = 0

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                self._thread.start()

    def drain(self, patience: float) -> bool:
        """Waits for the jobs submitted so far, unless one of them takes `patience` seconds."""
        if self._thread in (None, threading.current_thread()):
            return True
        reached = threading.Event()
        self.submit(reached.set)
        done = self._done
        while not reached.wait(patience):
            if done == self._done:
                return False
            done = self._done
        return True

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            with self._guard:
                job()
            del job  # it may hold a tensor
            self._done += 1

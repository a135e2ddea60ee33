"""A bound, in bytes, on the copies of tensors that this process holds for dumps and callbacks."""

import threading


class Budget:
    def __init__(self) -> None:
        self.limit = 0
        self.used = 0
        self._lock = threading.RLock()  # a lease may be collected while this thread holds it

    def lease(self, size: int) -> "Lease | None":
        with self._lock:
            if self.used + size > self.limit:
                return None
            self.used += size
        return Lease(self, size)

    def release(self, size: int) -> None:
        with self._lock:
            self.used -= size

    def reset_after_fork(self) -> None:
        self._lock = threading.RLock()


class Lease:
    """Travels with a copy, and gives its bytes back when the last holder lets go."""

    def __init__(self, budget: Budget, size: int) -> None:
        self._budget = budget
        self._size = size

    def __del__(self) -> None:
        self._budget.release(self._size)

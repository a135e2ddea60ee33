"""A result that is on its way from a device, and that several sites may be waiting for."""

from collections import deque
from collections.abc import Callable


class Promise:
    """A `Later` of a packed `Summary`. It takes no lock, and only its first outcome counts."""

    __slots__ = ("_outcomes", "_waiting")

    def __init__(self) -> None:
        self._outcomes: list[bytes | str] = []
        self._waiting: deque[tuple[Callable[[bytes], None], Callable[[str], None]]] = deque()

    def __call__(self, deliver: Callable[[bytes], None], lost: Callable[[str], None]) -> None:
        self._waiting.append((deliver, lost))
        if self._outcomes:
            self._tell()

    def settle(self, outcome: bytes | str) -> None:
        """`outcome` is the packed summary, or the reason why there is none."""
        self._outcomes.append(outcome)
        self._tell()

    def _tell(self) -> None:
        try:
            deliver, lost = self._waiting.popleft()
        except IndexError:
            return
        try:
            outcome = self._outcomes[0]
            deliver(outcome) if isinstance(outcome, bytes) else lost(outcome)
        finally:
            self._tell()

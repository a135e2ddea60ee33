"""What the rules have seen of one step, kept until it can be judged."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from debug_agent.adapters.core.rows import Subject

if TYPE_CHECKING:
    from debug_agent.adapters.core.recorder import Shot, Stamp

QUIET_SECONDS = 0.25
LONG_QUIET_SECONDS = 5.0
GIVE_UP_SECONDS = 600.0


class Held(NamedTuple):
    """A copy of a tensor, perhaps still on its device, that a rule may want to dump."""

    stamp: "Stamp"
    subject: Subject
    call: int
    read: Callable[[], NDArray[Any]]


class Evidence:
    def __init__(self, step: int) -> None:
        self.step = step
        self.readings: list[tuple[Shot, bytes]] = []
        self.notes: dict[str, float] = {}
        self.held: dict[tuple[Subject, int], Held] = {}
        self.held_bytes = 0
        self.suspects = 0
        self.has_nonfinite = False
        self.awaited = 0
        """Results that are still on a device."""
        self.unannounced = False
        """Whether results come without notice, so that only silence tells that all have."""
        self.ended = False
        self.touched = time.monotonic()
        self.stored: set[int] = set()

    def is_complete(self, has_successor: bool) -> bool:
        if not self.ended:
            return False
        quiet = time.monotonic() - self.touched
        if self.awaited > 0:
            return quiet > GIVE_UP_SECONDS
        return not self.unannounced or quiet > (
            QUIET_SECONDS if has_successor else LONG_QUIET_SECONDS
        )

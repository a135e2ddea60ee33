"""Counts steps by the best source that the program turns out to have."""

import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from debug_agent.protos.words import STEP_SOURCES

HOLD_SECONDS = 0.7
"""We cannot know that a better source exists until it first speaks: `adapters.step()` comes just
after the first `optimizer.step()`. So for this long after the first automatic boundary, rows stay
in the queue, where they can still be given back to the first step."""


@dataclass(eq=False, slots=True)
class Moment:
    """A step under one plan. Rows refer to it, and read its number only when they are sent."""

    step: int
    config: str
    held_until: float = 0.0
    calls: dict[tuple[str, str], int] = field(default_factory=dict)
    earlier_calls: dict[str, int] | None = None
    """After a merge into the first step: how often each site had been called before."""

    def next_call(self, site: str, phase: str = "forward") -> int:
        key = (site, phase)
        call = self.calls.get(key, 0)
        self.calls[key] = call + 1
        return call


class Clock:
    def __init__(self) -> None:
        self.moment = Moment(0, "")
        self._forced = "auto"
        self._best = "model"
        self._leader: Callable[[], object] = lambda: None
        self._counting: str | None = None
        self._doubtful: list[Moment] = []
        self._advances: deque[float] = deque(maxlen=10)

    @property
    def source(self) -> str:
        return self._best if self._forced == "auto" else self._forced

    @property
    def pace(self) -> float:
        """Recent steps a second. By the median, so that one pause does not count."""
        gaps = sorted(b - a for a, b in itertools.pairwise(list(self._advances)))
        return 1 / max(gaps[(len(gaps) - 1) // 2], 1e-6) if gaps else 0.0

    def configure(self, config: str, source: str) -> None:
        if source != self._forced:
            self._forced, self._counting, self._leader = source, None, lambda: None
            self._doubtful.clear()
        now = self.moment
        self.moment = Moment(now.step, config, now.held_until, now.calls)
        if self._doubtful:
            self._doubtful.append(self.moment)

    def expect(self, source: str) -> None:
        """Says that the program has `source`, so that lesser ones stop counting."""
        if STEP_SOURCES.index(source) < STEP_SOURCES.index(self._best):
            self._best = source
            if self._forced == "auto":
                self._leader = lambda: None

    def follows(self, source: str, owner: object = None, name: str = "") -> bool:
        """Whether a signal counts. Of several optimizers or models, only the first one does."""
        self.expect(source)
        if self.source not in STEP_SOURCES:
            return name == self.source
        if source != self.source:
            return False
        if self._leader() is None and owner is not None:
            try:
                self._leader = weakref.ref(owner)
            except TypeError:
                self._leader = lambda: owner
        return self._leader() is owner

    def advance(self, number: int | None = None) -> None:
        """Starts the next step, or step `number`."""
        now, ended = time.monotonic(), self.moment
        self._advances.append(now)
        step, held_until = ended.step + 1, ended.held_until
        if self._counting not in (None, self.source):
            # A better source speaks for the first time: all that went before was its first step.
            if number is None and now < held_until:
                self._merge_doubtful()
            step, held_until = 1, 0.0
            self._doubtful.clear()
        elif self._counting is None and self._forced == "auto" and self.source != "user":
            held_until = now + HOLD_SECONDS
            self._doubtful.append(ended)
        self._counting = self.source
        self.moment = Moment(step if number is None else number, ended.config, held_until)
        if now < held_until:
            self._doubtful.append(self.moment)
        else:
            self._doubtful.clear()

    def _merge_doubtful(self) -> None:
        earlier: dict[str, int] = {}
        for moment, following in zip(self._doubtful, [*self._doubtful[1:], None], strict=False):
            moment.step, moment.earlier_calls, moment.held_until = 0, dict(earlier), 0.0
            if following is None or following.calls is not moment.calls:
                for (site, phase), count in moment.calls.items():
                    earlier[site] = earlier.get(site, 0) + (count if phase == "forward" else 0)

"""Chooses the steps that are audited: those in which the sections with a `budget` read sites."""

import math
import time
from collections import deque
from statistics import median

FIRST_AUDITS = (0, 1, 3, 10, 20)
"""Counted from the start of a training, a resume or a bad step. The gap after the second shows
what a step takes without an audit."""
ALLOWANCE_SECONDS = 2.0
"""What those audits may cost in a whole run, beside the budget, so that short runs get answers."""
PERIODIC_SHARE = 0.5
"""Periodic work gets at most this part of the budget. The rest is left for the sentinel."""
LEAST_COST = 0.1
"""In steps. The measured cost is a difference of noisy times, and may seem to be nothing."""


class Audits:
    """An audit's cost is how much longer than usual the quickest recent audited step has taken.
    The others may have compiled, or saved a checkpoint."""

    def __init__(self) -> None:
        self.share = 0.0
        """The budget, as a fraction of the run's time. It is 0 if no section has one."""
        self.is_on = False
        """Whether the current step is audited."""
        self.is_possible = True
        """An adapter clears this if reading a site would change the program that is compiled."""
        self._asked: set[int] | None = None
        self._allowance = ALLOWANCE_SECONDS
        self._period = 0
        self._began = time.perf_counter()
        self._plain_seconds: deque[float] = deque(maxlen=15)
        self._audited_seconds: deque[float] = deque(maxlen=3)
        self._unpaid = 0
        """How many audits have yet to be taken from the allowance."""

    @property
    def step_seconds(self) -> float:
        """The time of a usual step without an audit; 0 until there has been one."""
        return median(self._plain_seconds or [0.0])

    def ask(self, step: int, is_urgent: bool = False) -> None:
        """Asks for the `FIRST_AUDITS` from `step` on, as far as the allowance lasts. After a bad
        step they are urgent, and get a new allowance."""
        if is_urgent:
            self._allowance = ALLOWANCE_SECONDS
        self._asked = {step + offset for offset in FIRST_AUDITS}

    def is_due(self, step: int) -> bool:
        if not (self.share and self.is_possible):
            return False
        if self._asked is None:
            self.ask(step)
            return True
        if step in self._asked and self._allowance > 0 and self._unpaid < len(FIRST_AUDITS):
            return True
        return self._period > 0 and step % self._period == 0

    def period(self, seconds: float, part: float = 1.0) -> int:
        """Every how many steps there is time for work that takes `seconds`, within `part` of what
        periodic work gets. It is a power of two, so that ranks and runs choose the same steps.
        It is 0 as long as the usual step's time is unknown."""
        spare = self.share * PERIODIC_SHARE * part * self.step_seconds
        return 1 << math.ceil(math.log2(max(seconds / spare, 1))) if spare else 0

    def pause(self, seconds: float) -> float:
        """How long to wait before work that has taken `seconds` may be done again."""
        return seconds / (self.share * PERIODIC_SHARE) if self.share else 0.0

    def step_ended(self) -> None:
        now = time.perf_counter()
        seconds, self._began = now - self._began, now
        (self._audited_seconds if self.is_on else self._plain_seconds).append(seconds)
        self._unpaid += self.is_on
        if self._unpaid and self._plain_seconds:
            usual = self.step_seconds
            cost = max(min(self._audited_seconds) - usual, 0)
            self._allowance -= self._unpaid * cost
            self._period, self._unpaid = self.period(max(cost, LEAST_COST * usual)), 0

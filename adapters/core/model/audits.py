"""Chooses the steps that are audited: those in which the sections with a `budget` read sites."""

import math
import time
from collections import deque
from statistics import median

FIRST_AUDITS = (0, 1, 2, 10, 20)
"""Counted from the start of a training, a resume or a bad step."""
ALLOWANCE_SECONDS = 2.0
"""What those audits may cost in a whole run, beside the budget, so that short runs get answers."""
PERIODIC_SHARE = 0.5
"""Periodic work gets at most this part of the budget. The rest is left for the sentinel."""
MIN_PERIOD = 32
"""At a budget of 1%. An audit's cost is a difference of noisy times, and may seem to be nothing."""


class Audits:
    """An audit's cost is how much longer its step has taken than the usual step."""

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
        """How many of the asked audits have yet to be taken from the allowance."""

    @property
    def step_seconds(self) -> float:
        """The time of a usual step without an audit; 0 until there has been one."""
        return median(self._plain_seconds or [0.0])

    def ask(self, step: int) -> None:
        """Asks for the `FIRST_AUDITS` from `step` on, as far as the allowance lasts."""
        self._asked = {step + offset for offset in FIRST_AUDITS}

    def is_due(self, step: int) -> bool:
        if not (self.share and self.is_possible):
            return False
        if self._asked is None:
            self.ask(step)
            return True
        if step in self._asked and self._allowance > 0:
            return True
        return self._period > 0 and step % self._period == 0

    def period(self, seconds: float, part: float = 1.0) -> int:
        """Every how many steps there is time for work that takes `seconds`, within `part` of what
        periodic work gets. It is a power of two, so that ranks and runs choose the same steps.
        It is 0 as long as the usual step's time is unknown."""
        spare = self.share * PERIODIC_SHARE * part * self.step_seconds
        return 1 << math.ceil(math.log2(max(seconds / spare, 1))) if spare else 0

    def step_ended(self) -> None:
        now = time.perf_counter()
        seconds, self._began = now - self._began, now
        if self.is_on:
            self._audited_seconds.append(seconds)
            self._unpaid += 1
            return
        self._plain_seconds.append(seconds)
        if self._unpaid:
            usual = self.step_seconds
            least = MIN_PERIOD * 0.01 * PERIODIC_SHARE * usual
            cost = max(median(self._audited_seconds) - usual, 0)
            self._allowance -= self._unpaid * cost
            self._period, self._unpaid = self.period(max(cost, least)), 0

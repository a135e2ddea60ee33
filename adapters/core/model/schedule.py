"""The plan in force, and those that wait for their step."""

import time
from collections import Counter, deque

from debug_agent.adapters.core.model.plan import Plan

MAX_WAITING_PLANS = 256
OVERDUE_SECONDS, OVERDUE_STEPS, OVERDUE_CALLS = 3.0, 10, 32
"""A server or an evaluation loop may never end its step. An edit is then applied within the step,
once it has waited all three: this many seconds, usual steps, and calls of one site."""


class Schedule:
    def __init__(self) -> None:
        self.plan = self.offered = Plan()
        """`offered` is the newest that has arrived, and may not be in force yet."""
        self.waiting: deque[Plan] = deque(maxlen=MAX_WAITING_PLANS)
        self.rejection = ("", "")
        """The hash of a newer plan that this process cannot follow, and why."""
        self.applied_at = 0
        self.missed_step: int | None = None
        """The step that the plan in force was meant for, if it came too late for that."""
        self._waiting_since = 0.0
        self._calls: Counter[str] = Counter()

    def offer(self, plan: Plan) -> None:
        """Runs on the link's thread."""
        if not self.waiting:
            self._waiting_since = time.monotonic()
        self.waiting.append(plan)
        self.offered, self.rejection = plan, ("", "")

    def is_overdue(self, called: str, steps_per_second: float) -> bool:
        """Ask at each outermost call that does not end the step, while a plan is waiting."""
        self._calls[called] += 1
        patience = max(OVERDUE_SECONDS, OVERDUE_STEPS / steps_per_second if steps_per_second else 0)
        waited = time.monotonic() - self._waiting_since
        return self._calls[called] >= OVERDUE_CALLS and waited >= patience

    def advance_to(self, step: int, overdue: bool = False) -> None:
        """Applies the newest plan whose step has come. Plans for later steps keep waiting."""
        if not self.waiting:
            return
        self._calls.clear()
        self._waiting_since = time.monotonic()
        due = [plan for plan in list(self.waiting) if overdue or (plan.from_step or 0) <= step]
        if not due:
            return
        while self.waiting and self.waiting.popleft() is not due[-1]:
            pass
        before, self.plan = self.plan, due[-1]
        if self.plan.hash != before.hash:
            meant_for = self.plan.from_step
            late = meant_for is not None and meant_for < step and bool(before.hash)
            self.applied_at, self.missed_step = step, meant_for if late else None

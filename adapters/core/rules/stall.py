"""Notices that the program has stopped getting anywhere, and where it stands."""

import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from debug_agent.adapters.core.rules.conditions import Finding
from debug_agent.adapters.core.rules.state import RuleState

if TYPE_CHECKING:
    from debug_agent.adapters.core.runtime import Runtime

MAX_FRAMES = 40


class Stalls:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._thread: int | None = None
        self._steps = 0
        self._visits_before: dict[RuleState, int] = {}
        self._progress: dict[RuleState, tuple[tuple[int, int], float]] = {}

    def begin_step(self) -> None:
        self._thread = threading.get_ident()
        self._steps += 1
        self._visits_before = {state: state.fired for state in self._runtime.judge.states}

    def find(self, states: Sequence[RuleState]) -> Iterator[tuple[RuleState, Finding]]:
        """Start-up, before the first step, may take as long as it likes."""
        now, before, self._progress = time.monotonic(), self._progress, {}
        for state in states if self._thread is not None else ():
            mark = (self._steps, state.fired)
            last, since = before.get(state, (mark, now))
            self._progress[state] = (mark, since if mark == last else now)
            if mark == last and now - since >= state.rule.after_seconds:
                yield state, self._describe(state)

    def _describe(self, state: RuleState) -> Finding:
        last = state.last
        site, tensor, _, phase = last[:4] if last else (None, None, None, None)
        frame = sys._current_frames().get(self._thread or 0)
        stack = list(traceback.walk_stack(frame))[:MAX_FRAMES] if frame else []
        frames = [f"{f.f_code.co_filename}:{line} in {f.f_code.co_name}" for f, line in stack]
        message = f"no progress for {state.rule.after_seconds:g} s"
        details = {
            "tensor": tensor,
            "phase": phase,
            "visits": state.fired - self._visits_before.get(state, 0),
        }
        where = f"; last seen: the {tensor} of {site}" if site else ""
        return Finding(message + where, dict(details), site, frames="\n".join(frames))

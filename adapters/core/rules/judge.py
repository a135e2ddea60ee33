"""Gathers what rules see, and judges each step once all of it has arrived."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from debug_agent.adapters.core.probes import Order
from debug_agent.adapters.core.rows import Subject
from debug_agent.adapters.core.rules.conditions import Finding
from debug_agent.adapters.core.rules.evidence import Evidence, Held
from debug_agent.adapters.core.rules.responses import Responses
from debug_agent.adapters.core.rules.stall import Stalls
from debug_agent.adapters.core.rules.state import RuleState
from debug_agent.protos.faults import is_nonfinite

if TYPE_CHECKING:
    from debug_agent.adapters.core.plan import Plan
    from debug_agent.adapters.core.recorder import Shot, Stamp
    from debug_agent.adapters.core.runtime import Runtime

MAX_READINGS = 100_000
"""In one step, and in the steps kept for `lookback` together."""
MAX_SUSPECTS = 16
TICK_SECONDS = 0.1


class Judge:
    """Safe to call from any thread."""

    def __init__(self, runtime: "Runtime") -> None:
        self.states: tuple[RuleState, ...] = ()
        self.responses = Responses(runtime)
        self.alert = True
        """Whether inputs are worth measuring: in a rule's first step, or after a suspect."""
        self._runtime = runtime
        self._stalls = Stalls(runtime)
        self._lock = threading.RLock()
        self._open: dict[int, Evidence] = {}
        self._past: deque[Evidence] = deque()
        self._newest = 0
        self._ticker: threading.Thread | None = None

    def apply(self, plan: "Plan") -> None:
        known = {state.rule: state for state in self.states}
        self.alert = self.alert or not known.keys() >= set(plan.rules)
        self.states = tuple(known.get(rule) or RuleState(rule) for rule in plan.rules)
        if not self.states:
            self._past.clear()
        elif self._ticker is None:
            self._ticker = threading.Thread(
                target=self._tick, name="debug-agent rules", daemon=True
            )
            self._ticker.start()

    def live(self, when: str) -> list[RuleState]:
        identity, step = self._runtime.launch.identity, self._runtime.clock.moment.step
        return [
            state
            for state in self.states
            if state.rule.when == when and state.is_due(step) and not state.why_off(identity, step)
        ]

    def begin_step(self) -> None:
        if self.states:
            self._stalls.begin_step()

    def expect(self, stamp: "Stamp", unannounced: bool = False) -> None:
        """Follow with `observe`, `note` or `miss`."""
        with self._lock:
            evidence = self._evidence(stamp)
            evidence.awaited += 1
            evidence.unannounced |= unannounced

    def observe(self, shot: "Shot", packed: bytes) -> None:
        with self._lock:
            evidence = self._evidence(shot.stamp)
            evidence.readings.append((shot, packed))
            if is_nonfinite(packed):
                evidence.has_nonfinite = True
                self.alert = self.alert or any(
                    state.condition.suspects(shot, packed) for state in self._own(shot.order)
                )
            self._arrived(evidence)

    def note(self, stamp: "Stamp", key: str, number: float | None) -> None:
        with self._lock:
            evidence = self._evidence(stamp)
            if number is not None:
                evidence.notes[key] = number
            self._arrived(evidence)

    def miss(self, stamp: "Stamp") -> None:
        self.note(stamp, "", None)

    def suspects(self, shot: "Shot", packed: bytes) -> bool:
        """Whether a tensor at hand should be held, because a rule may soon want to dump it."""
        step = shot.stamp[0].step
        if not any(
            "dump" in state.rule.then
            and state.may_fire(step)
            and state.condition.suspects(shot, packed)
            for state in self._own(shot.order)
        ):
            return False
        with self._lock:
            evidence = self._evidence(shot.stamp)
            evidence.suspects += 1
            return evidence.suspects <= MAX_SUSPECTS  # later ones have only caught it

    def has_room(self, order: Order, stamp: "Stamp", size: int) -> bool:
        with self._lock:
            armed = any(state.may_fire(stamp[0].step) for state in self._own(order))
            return armed and self._evidence(stamp).held_bytes + size <= order.hold_bytes

    def hold(
        self,
        order: Order,
        place: tuple["Stamp", Subject, int],
        size: int,
        copy: Callable[[], Callable[[], NDArray[Any]]],
    ) -> None:
        """If there is room, calls `copy`, whose result gives the array if a rule asks for it."""
        with self._lock:
            evidence = self._evidence(place[0])
            if place[1:] not in evidence.held and self.has_room(order, place[0], size):
                evidence.held_bytes += size
                evidence.held[place[1:]] = Held(*place, copy())

    def compiled(self, line: str, message: str, frames: str) -> None:
        """Compilations before the first step has ended are the expected ones."""
        step = self._runtime.clock.moment.step
        for state in self.live("recompiles") if self._runtime.tried else ():
            steps, rule = state.compilations[line], state.rule
            steps.append(step)
            if len(steps) >= rule.count and step - steps[0] < rule.window:
                summary = (
                    f"{len(steps)} compilations within {rule.window} steps; the last: {message}"
                )
                self._fire(state, step, Finding(summary, {"source": line}, frames=frames), None)

    def end_step(self) -> None:
        if not (self._open or self.alert):
            return
        with self._lock:
            for evidence in self._open.values():
                evidence.ended = True
            self.alert = False
            self.settle()

    def settle(self, *, at_once: bool = False) -> None:
        """Judges the steps that are complete; `at_once`, as after a flush, waits for no silence."""
        with self._lock:
            for evidence in list(self._open.values()):
                evidence.unannounced &= not (at_once and evidence.ended)
                if evidence.is_complete(evidence.step != self._newest):
                    self._judge(evidence)

    def _evidence(self, stamp: "Stamp") -> Evidence:
        step = stamp[0].step
        if (evidence := self._open.get(step)) is None:
            evidence = self._open[step] = Evidence(step)
            evidence.ended = step != self._runtime.clock.moment.step
            self._newest = step
        return evidence

    def _arrived(self, evidence: Evidence) -> None:
        evidence.awaited -= 1
        if evidence.ended:
            evidence.touched = time.monotonic()
            if not (evidence.awaited or evidence.unannounced):
                self.settle()
        elif len(evidence.readings) >= MAX_READINGS:  # a program that never ends a step
            self._judge(evidence)

    def _own(self, order: Order) -> list[RuleState]:
        return [state for state in order.probes if isinstance(state, RuleState)]

    def _judge(self, evidence: Evidence) -> None:
        del self._open[evidence.step]
        if not evidence.readings:
            return
        for state in self.states:
            readings = [
                reading for reading in evidence.readings if state in reading[0].order.probes
            ]
            if readings and (finding := state.condition.judge(evidence, readings)):
                self._fire(state, evidence.step, finding, evidence)
        evidence.held.clear()
        self._past.append(evidence)
        lookback = max((state.rule.lookback for state in self.states), default=0)
        while len(self._past) > lookback or sum(len(e.readings) for e in self._past) > MAX_READINGS:
            self._past.popleft()

    def _fire(self, state: RuleState, step: int, finding: Finding, now: Evidence | None) -> None:
        with self._lock:
            if state.may_fire(step):
                state.firings, state.fired_at = state.firings + 1, step
                past = list(self._past)[-state.rule.lookback :] if state.rule.lookback else []
                self.responses.respond(state, step, finding, [*past, now] if now else [])

    def _tick(self) -> None:
        while not self._runtime.closed:
            time.sleep(TICK_SECONDS)
            with self._runtime.guard:
                self.settle()
                for state, finding in self._stalls.find(self.live("stall")):
                    self._fire(state, self._runtime.clock.moment.step, finding, None)
                self.responses.stopper.tick()

"""A step whose readings the rules have been given. The last few are the look-back."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from debug_agent.adapters.core.model.probes import ProbeState
from debug_agent.adapters.core.record.step_readings import StepReadings
from debug_agent.protos.readings import READING


class JudgedStep:
    def __init__(self, readings: StepReadings, *, is_over: bool = True) -> None:
        self.readings = readings
        self._data = readings.unjudged(take=is_over)
        self.size = len(self._data) // READING.itemsize

    @cached_property
    def rows(self) -> NDArray[Any]:
        """Built on first use, so that a healthy step never pays for it."""
        return np.frombuffer(bytearray(self._data), READING)

    def asked_by(self, state: ProbeState) -> NDArray[np.bool_]:
        asking = np.array([state in gate.probes for gate in self.readings.gates])
        mask: NDArray[np.bool_] = asking[self.rows["gate"]]
        return mask

    def store(self, state: ProbeState) -> int:
        """Queues the rule's readings that are not stored yet. Returns how many found no room."""
        new = self.rows["stored"] == 0
        # A rule on a note has no readings of its own, so it stores those of the other rules.
        if not (state.rule and state.rule.note):
            new &= self.asked_by(state)
        self.rows["stored"][new] = 1
        return self.readings.enqueue(self.rows[new].view(np.uint8))

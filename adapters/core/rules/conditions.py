"""Whether a step's statistics meet a rule's `when`. One class for each, with its own memory."""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from debug_agent.adapters.core.plan import Rule
from debug_agent.protos import faults
from debug_agent.protos.summary import MEASURED, Summary

if TYPE_CHECKING:
    from debug_agent.adapters.core.recorder import Shot
    from debug_agent.adapters.core.rules.evidence import Evidence

MIN_HISTORY = 5

Readings = Sequence[tuple["Shot", bytes]]


class Finding(NamedTuple):
    message: str
    details: dict[str, object]
    site: str | None = None
    shot: "Shot | None" = None
    frames: str | None = None


def _key(shot: "Shot") -> faults.Key:
    return shot.subject[:3]


def _name(shot: "Shot") -> str:
    site, tensor, path = _key(shot)
    return f"the {tensor}{f'[{path}]' if path else ''} of {site}"


class Condition:
    """For the conditions that look at no value."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def suspects(self, shot: "Shot", packed: bytes) -> bool:
        """Whether this tensor may turn out to be the one. It must not change any memory."""
        return False

    def judge(self, evidence: "Evidence", readings: Readings) -> Finding | None:
        """Called for every step, even while the rule is cooling down, so that it can learn."""
        return None


class Nonfinite(Condition):
    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self._benign: set[faults.Key] = set()

    def suspects(self, shot: "Shot", packed: bytes) -> bool:
        if not faults.is_nonfinite(packed):
            return False
        return bool(Summary.unpack(packed).nan) or _key(shot) not in self._benign

    def judge(self, evidence: "Evidence", readings: Readings) -> Finding | None:
        if not evidence.has_nonfinite:
            return None
        shots, rows = {}, []
        for shot, packed in readings:
            summary, seq = Summary.unpack(packed), shot.stamp[1]
            shots[seq] = shot
            rows.append(faults.Reading(seq, *shot.subject[:4], shot.call, *summary[:4]))
        points = {shot.site.name for shot in shots.values() if shot.site.type == "inspect"}
        fault = faults.first_fault(rows, evidence.notes, self._benign, points)
        if fault is None:
            self._benign.update(r.key for r in rows if r.inf and r.phase == "forward")
            return None
        seen = fault.seen
        message = f"{_name(shots[seen.seq])} holds {seen.nan} NaN and {seen.inf} inf"
        details = {"kind": fault.kind, "benign": sorted(self._benign)[:1000]}
        return Finding(message, dict(details), fault.site, shots[seen.seq])


class _OnOneStatistic(Condition):
    def suspects(self, shot: "Shot", packed: bytes) -> bool:
        return bool(self._objection(shot, self._value(shot, packed)))

    def judge(self, evidence: "Evidence", readings: Readings) -> Finding | None:
        for shot, packed in sorted(readings, key=lambda reading: reading[0].stamp[1]):
            value = self._value(shot, packed)
            if objection := self._objection(shot, value):
                message = f"{self.rule.stat} of {_name(shot)} is {value:.6g}, {objection}"
                details = {"stat": self.rule.stat, "value": value}
                return Finding(message, dict(details), shot.site.name, shot)
        return None

    def _value(self, shot: "Shot", packed: bytes) -> float:
        """NaN, which meets no comparison, for a tensor that the rule does not judge."""
        summary = Summary.unpack(packed)
        if shot.subject.tensor not in self.rule.tensors or not summary.flags & MEASURED:
            return float("nan")
        if self.rule.stat == "absmax":
            return max(-summary.min, summary.max)
        return float(getattr(summary, self.rule.stat))

    def _objection(self, shot: "Shot", value: float) -> str:
        raise NotImplementedError


class Threshold(_OnOneStatistic):
    def _objection(self, shot: "Shot", value: float) -> str:
        if self.rule.above is not None and value > self.rule.above:
            return f"above {self.rule.above:g}"
        if self.rule.below is not None and value < self.rule.below:
            return f"below {self.rule.below:g}"
        return ""


class Spike(_OnOneStatistic):
    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self._history: defaultdict[faults.Key, deque[float]] = defaultdict(
            lambda: deque(maxlen=rule.window)
        )

    def judge(self, evidence: "Evidence", readings: Readings) -> Finding | None:
        finding = super().judge(evidence, readings)
        largest: dict[faults.Key, float] = {}
        for shot, packed in readings:
            if (size := abs(self._value(shot, packed))) >= largest.get(_key(shot), 0):
                largest[_key(shot)] = size
        for key, size in largest.items():
            self._history[key].append(size)
        return finding

    def _objection(self, shot: "Shot", value: float) -> str:
        history = list(self._history.get(_key(shot), ()))
        if len(history) < min(MIN_HISTORY, self.rule.window):
            return ""
        usual = statistics.median(history)
        if not abs(value) > self.rule.factor * usual > 0:
            return ""
        return f"{abs(value) / usual:.3g} times its median over {len(history)} steps"


def condition_for(rule: Rule) -> Condition:
    kinds = {"nonfinite": Nonfinite, "threshold": Threshold, "spike": Spike}
    return kinds.get(rule.when, Condition)(rule)

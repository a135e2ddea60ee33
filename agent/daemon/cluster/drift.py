"""`rank_drift`: holds each step's fingerprints until all ranks have sent theirs, and judges it."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from debug_agent.agent.config.rules import Rule
from debug_agent.agent.daemon.cluster.compare import Drift, covers, first_drift
from debug_agent.agent.daemon.cluster.fingerprints import Sheet, Stamp
from debug_agent.agent.daemon.cluster.notes import Alarm, Verdict

MAX_BYTES = 32 << 20
QUIET_SECONDS = 1.0
"""After this, a rank that has sent fewer tensors than another is taken to have no more."""


@dataclass
class _Step:
    sheets: list[Sheet] = field(default_factory=list)
    counts: Counter[int] = field(default_factory=Counter)
    changed: float = 0.0


class DriftJudge:
    def __init__(self) -> None:
        self.unjudged = 0
        """Steps that went without some rank's fingerprints."""
        self._steps: dict[tuple[int, str], _Step] = {}
        self._size = 0
        self._started: dict[int, float] = {}
        self._latest: dict[tuple[str, int], int] = {}
        self._restarted = 0.0
        self._fired: dict[str, set[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._steps)

    def add(self, sheets: Iterable[Sheet]) -> None:
        for sheet in sheets:
            stamp, origin = sheet.stamp, sheet.stamp.origin
            if origin.started > self._started.setdefault(origin.rank, origin.started):
                self._begin_attempt(origin.rank, origin.started)
            if stamp.time >= self._restarted:
                self._hold(sheet)

    def take(self, keep: Callable[[Sheet], bool] = lambda _: True) -> list[Sheet]:
        sheets = [sheet for step in self._steps.values() for sheet in step.sheets if keep(sheet)]
        self._steps, self._size = {}, 0
        return sheets

    def judge(
        self,
        find_rule: Callable[[str, str], Rule | None],
        world_size: int,
        verdicts: Sequence[Verdict],
        patience: float,
    ) -> Iterator[tuple[Stamp, Alarm]]:
        """In the order of steps. One that lacks a rank waits for `patience` seconds."""
        waiting = set()
        for number, name in sorted(self._steps):
            step, crowded = self._steps[number, name], self._size > MAX_BYTES
            if name in waiting and not crowded:
                continue
            rule = find_rule(name, step.sheets[0].stamp.config)
            if rule is not None and not self._is_complete(step, rule, world_size):
                if not crowded and time.monotonic() - step.changed < patience:
                    waiting.add(name)
                    continue
                self.unjudged += 1
            self._size -= sum(sheet.size for sheet in self._steps.pop((number, name)).sheets)
            may_fire = rule is not None and self._may_fire(name, number, rule, verdicts)
            if rule is not None and may_fire and (drift := first_drift(step.sheets, rule)):
                self._fired[name].add(number)
                stamp = next(s.stamp for s in step.sheets if s.stamp.origin.rank == drift.ranks[0])
                yield stamp, _alarm(stamp, drift)

    def shed(self) -> None:
        """For a node that cannot pass fingerprints on. The newest go, to keep the first fault."""
        for key in sorted(self._steps, reverse=True) if self._size > MAX_BYTES else ():
            self._size -= sum(sheet.size for sheet in self._steps.pop(key).sheets)
            self.unjudged += 1
            if self._size <= MAX_BYTES:
                return

    def _hold(self, sheet: Sheet) -> None:
        stamp, rank = sheet.stamp, sheet.stamp.origin.rank
        step = self._steps.setdefault((stamp.step, stamp.rule), _Step())
        step.sheets.append(sheet)
        step.counts[rank] += len(sheet.keys)
        step.changed = time.monotonic()
        self._latest[stamp.rule, rank] = stamp.step
        self._size += sheet.size

    def _begin_attempt(self, rank: int, started: float) -> None:
        """The same step of another attempt has other values."""
        if self._started[rank] >= self._restarted:  # the first to be back
            self._restarted = started
            self._fired.clear()
        self._started[rank] = started
        self._latest.clear()
        for sheet in self.take(lambda sheet: sheet.stamp.time >= self._restarted):
            self._hold(sheet)

    def _is_complete(self, step: _Step, rule: Rule, world_size: int) -> bool:
        stamp = step.sheets[0].stamp
        expected = [
            rank
            for rank in (range(world_size) if world_size > 1 else self._started)
            if covers(rule.ranks, rank) and any(covers(g, rank) for g in rule.groups or [()])
        ]
        if len(expected) < 2:
            return world_size > 0  # if the run's size is not known, another rank may yet appear
        most, quiet = max(step.counts.values()), time.monotonic() - step.changed > QUIET_SECONDS
        return all(
            self._latest.get((stamp.rule, rank), -1) > stamp.step
            or step.counts[rank] >= (1 if quiet else most)
            for rank in expected
        )

    def _may_fire(self, name: str, step: int, rule: Rule, verdicts: Sequence[Verdict]) -> bool:
        """Verdicts tell what was found before this agent, or this node, was the judge."""
        since = max(self._restarted, min(self._started.values()))
        fired = self._fired.setdefault(name, set())
        fired.update(v.step for v in verdicts if v.rule == name and v.time >= since)
        return len(fired) < rule.limit and step > max(fired, default=-math.inf) + rule.cooldown


def _alarm(stamp: Stamp, drift: Drift) -> Alarm:
    site, tensor, path, _ = drift.key
    ranks = ", ".join(map(str, drift.ranks[:16])) + ", ..." * (len(drift.ranks) > 16)
    who = f"between ranks {ranks}" if drift.ranks == drift.compared else f"on rank {ranks}"
    size = f"by {drift.difference:.3g} relative" if drift.difference else "in its checksum"
    details = {
        "when": "rank_drift",
        "kind": "rank_drift",
        "tensor": tensor,
        "path": path,
        "ranks": drift.ranks,
        "compared": len(drift.compared),
        "difference": drift.difference if math.isfinite(drift.difference) else "Infinity",
    }
    what = f"{tensor} {path!r}" if path else tensor
    return Alarm(
        rule=stamp.rule,
        step=stamp.step,
        config=stamp.config,
        rank=stamp.origin.rank,
        host=stamp.origin.host,
        started=stamp.origin.started,
        site=site,
        message=f"the {what} of {site} differs {who}, {size}",
        details=json.dumps(details),
    )

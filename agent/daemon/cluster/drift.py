"""`rank_drift`: buffers each step's fingerprints until all ranks have sent theirs, then
compares."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from debug_agent.agent.config.rules import Rule
from debug_agent.agent.config.units import covers
from debug_agent.agent.daemon.cluster.compare import Drift, first_drift
from debug_agent.agent.daemon.cluster.fingerprints import FingerprintStamp, RankFingerprints
from debug_agent.agent.daemon.cluster.notes import Alarm, FiringVerdict
from debug_agent.diagnosis.drift.rule import Difference

MAX_BYTES = 32 << 20
QUIET_SECONDS = 1.0
"""After this much silence, a rank that sent fewer tensors than the others counts as finished."""


@dataclass
class _Step:
    sheets: list[RankFingerprints] = field(default_factory=list)
    counts: Counter[int] = field(default_factory=Counter)
    changed: float = 0.0


class DriftDetector:
    def __init__(self) -> None:
        self.unjudged = 0
        """How many steps were closed without the fingerprints of some rank."""
        self._steps: dict[tuple[int, str], _Step] = {}
        self._size = 0
        self._started: dict[int, float] = {}
        self._latest: dict[tuple[str, int], int] = {}
        self._restarted = 0.0
        self._fired: dict[str, set[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._steps)

    def add(self, sheets: Iterable[RankFingerprints]) -> None:
        for sheet in sheets:
            stamp, origin = sheet.stamp, sheet.stamp.origin
            if origin.started > self._started.setdefault(origin.rank, origin.started):
                self._begin_attempt(origin.rank, origin.started)
            if stamp.time >= self._restarted:
                self._hold(sheet)

    def take(
        self, keep: Callable[[RankFingerprints], bool] = lambda _: True
    ) -> list[RankFingerprints]:
        sheets = [sheet for step in self._steps.values() for sheet in step.sheets if keep(sheet)]
        self._steps, self._size = {}, 0
        return sheets

    def judge(
        self,
        find_rule: Callable[[str, str], Rule | None],
        world_size: int,
        verdicts: Sequence[FiringVerdict],
        patience: float,
    ) -> Iterator[tuple[FingerprintStamp, Alarm]]:
        """Compares the steps in order, and yields an alarm for each firing. A step that lacks a
        rank waits up to `patience` seconds."""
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

    def drop_excess(self) -> None:
        """Bounds memory on a node that cannot forward its fingerprints. The newest steps are
        dropped, since the first drift matters most."""
        for key in sorted(self._steps, reverse=True) if self._size > MAX_BYTES else ():
            self._size -= sum(sheet.size for sheet in self._steps.pop(key).sheets)
            self.unjudged += 1
            if self._size <= MAX_BYTES:
                return

    def _hold(self, sheet: RankFingerprints) -> None:
        stamp, rank = sheet.stamp, sheet.stamp.origin.rank
        step = self._steps.setdefault((stamp.step, stamp.rule), _Step())
        step.sheets.append(sheet)
        step.counts[rank] += len(sheet.keys)
        step.changed = time.monotonic()
        self._latest[stamp.rule, rank] = stamp.step
        self._size += sheet.size

    def _begin_attempt(self, rank: int, started: float) -> None:
        """Handles a rank's restart. Older fingerprints would not match, so they are discarded."""
        if self._started[rank] >= self._restarted:  # the first rank to return after this restart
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

    def _may_fire(
        self, name: str, step: int, rule: Rule, verdicts: Sequence[FiringVerdict]
    ) -> bool:
        """Applies the rule's `limit` and `cooldown`. `verdicts` adds the firings that another node,
        or an earlier agent, found."""
        since = max(self._restarted, min(self._started.values()))
        fired = self._fired.setdefault(name, set())
        fired.update(v.step for v in verdicts if v.rule == name and v.time >= since)
        return len(fired) < rule.limit and step > max(fired, default=-math.inf) + rule.cooldown


def _alarm(stamp: FingerprintStamp, drift: Drift) -> Alarm:
    site, tensor, path, _ = drift.key
    ranks = ", ".join(map(str, drift.ranks[:16])) + ", ..." * (len(drift.ranks) > 16)
    who = f"between ranks {ranks}" if drift.ranks == drift.compared else f"on rank {ranks}"
    if len(drift.compared) == 1:
        who = f"between the devices of rank {ranks}"
    size = f"by {drift.difference:.3g} relative" if drift.difference else "in its checksum"
    evidence = Difference(
        tensor=tensor,
        path=path,
        ranks=drift.ranks,
        compared=len(drift.compared),
        difference=drift.difference if math.isfinite(drift.difference) else "Infinity",
    )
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
        details=json.dumps(evidence.details("rank_drift")),
    )

"""Chooses a run's first fault, and assembles the report around it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from debug_agent.agent.analysis.why import causes, endings, evidence, hangs, performance
from debug_agent.agent.analysis.why.attempts import doubt_misnumbered, latest_attempt
from debug_agent.agent.analysis.why.firings import rule_faults, rule_notices
from debug_agent.agent.analysis.why.nonfinite import first_nonfinite
from debug_agent.agent.analysis.why.run import Row, RunReader
from debug_agent.agent.analysis.why.watched import beside_a_fault, what_was_watched
from debug_agent.agent.store.reader import Store
from debug_agent.diagnosis.nonfinite.origin import ROOT
from debug_agent.protos.processes import user_line

_KINDS = {
    "nan": "NaN",
    "training_loop": "a mistake in the training loop",
    "rank_drift": "drift between ranks",
    "recompiles": "repeated compilation",
}


@dataclass(frozen=True)
class Verdict:
    run: str
    fault: Row | None
    later_faults: list[Row]
    skipped_steps: list[int]
    slow_ranks: list[Row]
    recompiles: list[Row]
    unwatched: list[str] = field(default_factory=list)
    """What was not watched in the latest attempt, and why."""
    nothing_watched: bool = False
    latest_attempt: Row | None = None
    """For a run that was started again: that `attempt`, and its own first `fault`."""
    notices: list[Row] = field(default_factory=list)
    """Findings that may be intended, and so do not change the exit code."""
    ended: Row | None = None
    """Once the latest attempt is over: its `state`, and how each of its `ranks` ended."""
    skipped_by: str = ""
    """Set if it was not GradScaler that skipped the `skipped_steps`."""

    def as_json(self) -> dict[str, Any]:
        """`fault` is always there, and with `ended` so are `notices` and `unwatched`. The other
        findings are there only if there are any."""
        found = {key: value for key, value in asdict(self).items() if value and key != "run"}
        return {"fault": None} | ({"notices": [], "unwatched": []} if self.ended else {}) | found

    def lines(self) -> list[str]:
        if self.fault is None:
            lines = [self._without_fault()]
        else:
            lines = [*self._opening(self.fault), f"First fault: {self._headline(self.fault)}"]
            lines += [*self._attempts(self.fault), *evidence.lines(self.fault)]
            lines.append(f"Try: {causes.advice(self.fault)}.")
        lines += self._remarks()
        if self.skipped_steps:
            steps = [n for n in self.skipped_steps if n != (self.fault or {}).get("step")]
            said = f"Expected: {self.skipped_by or 'GradScaler'} skipped"
            if self.skipped_by and self.fault and self.fault["kind"] in ("nan", "inf"):
                # Nothing shows that a scaler did it: the fault may have come again.
                said = "The program also discarded gradients that were not finite, in"
            lines += [f"{said} steps {evidence.abridged(steps)}."] if steps else []
        for slow in self.slow_ranks:
            lines.append(
                f"Slow: rank {slow['rank']} takes {slow['ratio']:.2f} times the median rank."
            )
        for again in self.recompiles:
            where = again["place"] or "an unknown line"
            lines.append(f"Compiled {again['count']} more times at {where}: {again['message']}")
        return lines

    def brief(self) -> list[str]:
        """The report without the evidence, as `debug-agent run` prints it."""
        opening = [self._without_fault()] if self.fault is None else self._opening(self.fault)
        attempts = [] if self.fault is None else self._attempts(self.fault)
        return [*opening, *attempts, *self._remarks()]

    @staticmethod
    def _opening(fault: Row) -> list[str]:
        line = fault["user_source"]
        return [fault["cause"], *([f"Your line: {line}"] if line else [])]

    def _remarks(self) -> Iterator[str]:
        for later in self.later_faults:
            yield f"Later: {self._headline(later)} ({causes.first_line(later['message'])})"
        for notice in self.notices[:10]:
            line = f" Your line: {notice['user_source']}" if notice["user_source"] else ""
            yield f"Notice: {notice['cause']}{line}"
        yield from (f"Not watched: {gap}." for gap in self.unwatched)

    def _without_fault(self) -> str:
        run = f"run {self.run}"
        if self.latest_attempt is not None:
            run += f" (its latest attempt, {self.latest_attempt['attempt']})"
        is_over = bool(self.ended and self.ended["state"] == "finished")
        finished = " Its ranks have finished or detached." * is_over
        if self.nothing_watched:
            return f"No verdict: as far as the store shows, nothing was watched in {run}.{finished}"
        return f"No fault in what the probes and rules of {run} have watched.{finished}"

    def _headline(self, fault: Row) -> str:
        attempt = "" if self.latest_attempt is None else f", in attempt {fault['attempt']}"
        return _headline(fault) + attempt

    def _attempts(self, first: Row) -> Iterator[str]:
        if (latest := self.latest_attempt) is None:
            return
        if latest["fault"] == first:
            yield f"That is in the run's latest attempt, {latest['attempt']}."
            return
        if latest["fault"] is not None:
            outcome = f"has a fault of its own: {_headline(latest['fault'])}"
        elif self.nothing_watched:
            outcome = "has no verdict, since nothing was watched in it"
        else:
            outcome = "has no fault in what was watched"
        yield (
            f"That was in attempt {first['attempt']}, before the run was started again. "
            f"The latest, attempt {latest['attempt']}, {outcome}."
        )


def why(store: Store, run: str | None = None) -> Verdict:
    """Finds the first fault of `run`, which defaults to the store's latest run."""
    asked = RunReader(store, store.find_run(run))
    faults = _faults(asked)
    current, current_faults, about_latest = asked, faults, None
    if latest := latest_attempt(asked):
        current = RunReader(store, asked.name, latest.scope)
        doubt_misnumbered(asked, faults)
        if faults and (faults[0]["attempt"], faults[0]["rank"]) not in latest.processes:
            doubt_misnumbered(asked, current_faults := _faults(current))
        about_latest = {"attempt": latest.number, "fault": next(iter(current_faults), None)}
    watched = beside_a_fault(current) if current_faults else what_was_watched(current)
    state, ranks = endings.state(current), list(map(endings.summary, current.processes))
    is_over = state == "lost" or (state != "live" and bool(ranks))
    return Verdict(
        asked.name,
        faults[0] if faults else None,
        faults[1:],
        performance.skipped_steps(asked),
        performance.slow_ranks(asked),
        performance.recompiles(asked),
        watched.gaps,
        not watched.anything,
        about_latest,
        [*rule_notices(current), *endings.notices(current, state)],
        {"state": state, "ranks": ranks} if is_over else None,
        performance.skipped_by(asked),
    )


def _faults(run: RunReader) -> list[Row]:
    found = [*filter(None, [first_nonfinite(run)]), *rule_faults(run)]
    found.sort(key=lambda fault: (fault["attempt"] or 0, fault["step"], fault["seq"] or 0))
    if death := endings.first_death(run):
        later = (n for n, fault in enumerate(found) if _comes_after(fault, death))
        place = next(later, len(found))
        has_stalled = any((f["kind"], f["attempt"]) == ("stall", death["attempt"]) for f in found)
        hang = None if has_stalled else hangs.before_death(run, death)
        found[place:place] = filter(None, [hang, death])
    return [_explained(run, fault) for fault in found]


def _comes_after(fault: Row, death: Row) -> bool:
    """A death ends its attempt, though the other ranks may then stall, waiting for the dead one."""
    if (fault["attempt"] or 0) != death["attempt"]:
        return bool((fault["attempt"] or 0) > death["attempt"])
    return bool(fault["kind"] == "stall" and fault["time"] and fault["time"] > death["time"])


def _explained(run: RunReader, fault: Row) -> Row:
    """Adds the keys that every kind of fault has."""
    site = fault["site"] or ""
    lines = [*fault.get("frames", ()), str(fault["source"] or "")]
    op = site.rpartition(":")[2].partition("#")[0] if ":" in site and "#" in site else None
    common = {
        "op": fault.get("op") or op,
        "cause": fault.get("cause") or causes.cause(fault),
        "user_source": user_line(lines)
        or run.user_source_of(site or (ROOT if "note" in fault else "")),
    }
    return {key: value for key, value in (fault | common).items() if key != "time"}


def _headline(fault: Row) -> str:
    kind = _KINDS.get(fault["kind"], fault["kind"])
    site = f", in {fault['site']}" if fault["site"] else ""
    phase = f" ({fault['phase']})" if fault["site"] and fault["phase"] else ""
    return f"{kind} at step {fault['step']} on rank {fault['rank']}{site}{phase}"

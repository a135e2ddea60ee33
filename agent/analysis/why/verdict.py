"""Chooses the first fault, and puts the findings into sentences."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from debug_agent.agent.analysis.why import habits
from debug_agent.agent.analysis.why.firings import rule_faults
from debug_agent.agent.analysis.why.nonfinite import first_nonfinite
from debug_agent.agent.analysis.why.run import Row, Run
from debug_agent.agent.store.reader import Store

_KINDS = {"nan": "NaN", "rank_drift": "drift between ranks", "recompiles": "repeated compilation"}
_MAX_FRAMES = 8


@dataclass(frozen=True)
class Verdict:
    run: str
    fault: Row | None
    later_faults: list[Row]
    skipped_steps: list[int]
    slow_ranks: list[Row]
    recompiles: list[Row]

    def as_json(self) -> dict[str, Any]:
        """`fault` is always there; the other findings only if there are any."""
        found = {key: value for key, value in asdict(self).items() if value and key != "run"}
        return {"fault": None} | found

    def lines(self) -> list[str]:
        if self.fault is None:
            lines = [f"No fault in what the probes and rules of run {self.run} have watched."]
        else:
            lines = [f"First fault: {_headline(self.fault)}", *_details(self.fault)]
        lines += [f"Later: {_headline(fault)} ({fault['message']})" for fault in self.later_faults]
        if self.skipped_steps:
            lines.append(f"Expected: GradScaler skipped steps {_some(self.skipped_steps)}.")
        for slow in self.slow_ranks:
            lines.append(
                f"Slow: rank {slow['rank']} takes {slow['ratio']:.2f} times the median rank."
            )
        for again in self.recompiles:
            where = again["place"] or "an unknown line"
            lines.append(f"Compiled {again['count']} more times at {where}: {again['message']}")
        return lines


def why(store: Store, run: str | None = None) -> Verdict:
    """By default, of the latest run."""
    asked = Run(store, store.find_run(run))
    faults = [*filter(None, [first_nonfinite(asked)]), *rule_faults(asked)]
    faults.sort(key=lambda fault: (fault["attempt"] or 0, fault["step"], fault["seq"] or 0))
    return Verdict(
        asked.name,
        faults[0] if faults else None,
        faults[1:],
        habits.skipped_steps(asked),
        habits.slow_ranks(asked),
        habits.recompiles(asked),
    )


def _some(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 10} more" if len(numbers) > 10 else ""
    return ", ".join(map(str, numbers[:10])) + more


def _headline(fault: Row) -> str:
    kind = _KINDS.get(fault["kind"], fault["kind"])
    site = f", in {fault['site']}" if fault["site"] else ""
    phase = f" ({fault['phase']})" if fault["site"] and fault["phase"] else ""
    return f"{kind} at step {fault['step']} on rank {fault['rank']}{site}{phase}"


def _details(fault: Row) -> Iterator[str]:
    if fault["source"]:
        yield f"Source: {fault['source']}"
    if fault["kind"] in ("nan", "inf") and fault["site"]:
        path = f"[{fault['path']}]" if fault["path"] else ""
        place = f"{fault['tensor']}{path} of {fault['seen_at']}"
        yield f"First seen in the {place}: {fault['message']}."
    else:
        yield f"{'Rule ' + fault['rule'] if 'rule' in fault else 'Seen'}: {fault['message']}."
    if (finite := fault.get("inputs_finite")) is not None:
        what = (
            "Its inputs were" if fault["phase"] == "forward" else "The gradient that reached it was"
        )
        yield f"{what} {'still finite' if finite else 'already not finite'}."
    if growth := [point for point in fault.get("growth", ()) if point["absmax"] is not None]:
        sizes = ", ".join(f"{point['absmax']:.3g}" for point in growth)
        yield f"Its largest value in steps {growth[0]['step']} to {growth[-1]['step']}: {sizes}."
    if len(fault.get("began_on", ())) > 1:
        yield f"It shows at the same point on ranks {_some(fault['began_on'])}."
    if fault.get("spread_to"):
        yield f"Ranks that got it later, as through an all-reduce: {_some(fault['spread_to'])}."
    if fault.get("waiting"):
        yield f"Ranks that are waiting: {_some(fault['waiting'])}."
    yield from (f"  {frame}" for frame in fault.get("frames", [])[:_MAX_FRAMES])
    for dump in fault.get("dump_files", [])[:6]:
        late = "" if dump["step"] == fault["step"] else f", taken later, at step {dump['step']}"
        what = " ".join(filter(None, (dump["site"], dump["tensor"], dump["path"])))
        yield f"Dump {dump['id']} ({what}{late}): {dump['file']}"
    yield from (f"Not sure: {doubt}." for doubt in fault["doubts"])

"""Which rank a hang is due to, from each rank's stack and its record of collectives."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from debug_agent.agent.analysis.why import endings
from debug_agent.agent.analysis.why.run import Row, RunReader, parsed
from debug_agent.protos.processes import line_of, user_line

_IN_A_COLLECTIVE = ("/torch/distributed/", "/torch/nn/parallel/")
_MAYBE_WAITING = (*_IN_A_COLLECTIVE, "/torch/autograd/", "/jax/_src/")
_SAME_SIZES = ("all_reduce", "broadcast", "reduce")
_DEFAULT_GROUP = "0"


class Collective(NamedTuple):
    group: str
    number: int
    op: str
    inputs: str
    done: bool

    def __str__(self) -> str:
        return f"{self.op} of {self.inputs}" if self.inputs else self.op

    @property
    def signature(self) -> str:
        """What must be the same on every rank."""
        return str(self) if self.op in _SAME_SIZES else self.op


@dataclass(eq=False)
class Snapshot:
    """One rank's stack and collectives at the time of the hang."""

    rank: int
    step: int
    frames: list[str]
    collectives: list[Collective]
    failed: bool = False
    """Whether the rank raised in its last collective, which the record then marks as done."""
    silent: bool = False
    """Whether the rank could not report, and was read from outside."""
    visits: int = 0

    @property
    def pending(self) -> Collective | None:
        unfinished = (entry for entry in self.collectives if not entry.done)
        return next(unfinished, self.collectives[-1] if self.failed and self.collectives else None)

    @property
    def is_waiting(self) -> bool:
        """Whether the rank waits for others. On a GPU the host runs ahead and then waits elsewhere,
        as in `.item()`, so the record of collectives is trusted before the stack."""
        libraries = _IN_A_COLLECTIVE if self.collectives else _MAYBE_WAITING
        by_stack = any(library in frame for library in libraries for frame in self.frames[:1])
        return self.failed or self.pending is not None or (by_stack and not self.silent)

    def has_not_entered(self, other: Collective | None) -> bool:
        if other is None:
            return False
        own = [entry.number for entry in self.collectives if entry.group == other.group]
        return max(own, default=0) < other.number and bool(own or other.group == _DEFAULT_GROUP)


def of_stall(run: RunReader, stalls: list[Row]) -> Row:
    """Merges the ranks' own reports of a stall into one fault, which names the rank to blame."""
    own = {fault["rank"]: fault for fault in reversed(stalls)}
    snapshots = [
        Snapshot(
            rank,
            fault["step"],
            fault["frames"],
            _collectives(fault.get("collectives")),
            silent=bool(fault.get("silent")),
            visits=fault.get("visits") or 0,
        )
        for rank, fault in sorted(own.items())
    ]
    found = _diagnose(run, stalls[0]["attempt"], snapshots)
    blank = {
        "site": None,
        "phase": None,
        "threads": {},
        "message": stalls[0]["message"].split(";")[0],
    }
    fault = own.get(found["rank"]) or stalls[0] | blank
    if found["mismatch"]:  # the rank's last site says nothing about a mismatch
        fault = fault | blank | {"threads": fault.get("threads", {})}
    if isinstance(seconds := fault.get("watched_seconds"), int | float):
        found |= _seen_by_attach(found, snapshots, seconds)
    return {key: value for key, value in fault.items() if key != "collectives"} | found


def _seen_by_attach(found: Row, snapshots: list[Snapshot], seconds: float) -> Row:
    """`debug-agent attach` has the stacks, but neither steps nor a record of collectives."""
    waiting = [snapshot for snapshot in snapshots if snapshot.is_waiting]
    cause = f"Rank {found['rank']} made no progress in the {seconds:g} s that it was watched"
    doubts = ["it may only be slow, and its step is unknown; `attach --wait` watches for longer"]
    if len(waiting) == len(snapshots) > 1:
        cause = f"Every rank was waiting for the {seconds:g} s that they were watched"
        doubts.append("which rank is to blame is unknown; compare their lines")
    elif waiting and len(snapshots) > 1:
        cause += f", and held up {_ranks(waiting)}"
    if not found["frames"]:
        doubts.append("its stack is unknown; install py-spy, and attach again")
    return {"cause": f"{cause}.", "doubts": doubts, "sure": False}


def before_death(run: RunReader, death: Row) -> Row | None:
    """The hang that ended in this death, if it was a collective's time-out or mismatch."""
    peers = [process for process in run.processes if process["attempt"] == death["attempt"]]
    first = next(process for process in peers if process["rank"] == death["rank"])
    snapshots = [_from_ending(p) for p in peers if endings.is_dead(p) and p["frames"]]
    # NCCL's watchdog aborts the process, and raises nothing.
    aborted = first["state"] == "killed" and first["signal"] in ("SIGABRT", None)
    gave_up = endings.timed_out(first) or (aborted and _from_ending(first).pending is not None)
    mismatched = (aborted or endings.failed_in_a_collective(first)) and _mismatch(snapshots)
    if death["left_before"] or not snapshots or not (gave_up or mismatched):
        return None
    fault = {key: death[key] for key in ("step", "attempt", "seq", "time", "dumps", "dump_files")}
    fault |= {"kind": "stall", "site": None, "phase": None}
    fault["message"] = f"rank {death['rank']} then ended while it was in a collective"
    return fault | _diagnose(run, death["attempt"], snapshots)


def _from_ending(process: Row) -> Snapshot:
    frames = (process["frames"] or "").splitlines()
    collectives = _collectives(parsed(process["collectives"], list))
    failed = endings.failed_in_a_collective(process)
    return Snapshot(process["rank"], process["step"], frames, collectives, failed)


def _collectives(entries: object) -> list[Collective]:
    kinds = [str, int, str, str, bool]
    rows = entries if isinstance(entries, list) else []
    values = ([row.get(key) for key in Collective._fields] for row in rows if isinstance(row, dict))
    return [Collective._make(row) for row in values if list(map(type, row)) == kinds]


def _diagnose(run: RunReader, attempt: int, snapshots: list[Snapshot]) -> Row:
    """Blames the ranks with the rarest call if collectives do not match. Otherwise it blames a rank
    that is not waiting, then one that has reported nothing, then the one that is furthest behind.
    """
    pending = {snapshot.pending for snapshot in snapshots}
    behind = [s for s in snapshots if any(map(s.has_not_entered, pending))]
    culprit = min(snapshots, key=lambda s: (s.is_waiting, s not in behind, s.step, s.visits))
    ranks = run.rows("SELECT DISTINCT rank FROM events WHERE attempt = ?", attempt)
    absent = sorted({row["rank"] for row in ranks} - {snapshot.rank for snapshot in snapshots})
    awaited = min(filter(None, (s.pending for s in snapshots if s is not culprit)), default=None)
    cause = ""
    doubts: list[str] = []
    op: str | None = None
    if sides := _mismatch(snapshots):
        (entry, odd), *_ = sides
        culprit, op = odd[0], entry.op
        calls = ", while ".join(f"{_ranks(members)} called {call}" for call, members in sides[:3])
        cause = f"The ranks' collectives do not match at step {culprit.step}: {calls}."
    elif culprit.is_waiting and absent:
        awaited, culprit = culprit.pending, Snapshot(absent[0], culprit.step, [], [])
        op = awaited.op if awaited else None
        cause = f"The others wait for rank {culprit.rank}, which has reported nothing."
        doubts = ["it may have died, left, or be in native code that holds the GIL"]
    elif culprit.is_waiting and len(snapshots) > 1:
        cause = f"Every rank is waiting at step {culprit.step}; rank {culprit.rank} is the last."
        doubts = ["every rank is waiting; this one came the least far"]
    elif awaited is not None:
        op, waiting = awaited.op, [snapshot for snapshot in snapshots if snapshot.pending]
        cause = (
            f"Rank {culprit.rank} is late at step {culprit.step}: "
            f"it has not reached the {op} that {_ranks(waiting)} entered."
        )
    if culprit.silent and not culprit.frames:
        doubts.append("its stack is unknown; with py-spy on PATH, the agent reads it from outside")
    return {
        "rank": culprit.rank,
        "step": culprit.step,
        "cause": cause,
        "op": op,
        "frames": culprit.frames,
        "source": line_of(culprit.frames[0]) if culprit.frames else None,
        "mismatch": bool(sides),
        "places": _places(snapshots),
        "waiting": [snapshot.rank for snapshot in snapshots if snapshot is not culprit],
        "sure": not doubts,
        "doubts": doubts,
    }


def _mismatch(snapshots: list[Snapshot]) -> list[tuple[Collective, list[Snapshot]]]:
    """The first collective on which ranks disagree: each version with its ranks, rarest first."""
    calls: defaultdict[tuple[int, str], dict[Snapshot, Collective]] = defaultdict(dict)
    for snapshot in snapshots:
        for entry in snapshot.collectives:
            calls[entry.number, entry.group].setdefault(snapshot, entry)
    for _, by_rank in sorted(calls.items()):
        versions: dict[str, tuple[Collective, list[Snapshot]]] = {}
        for snapshot, entry in by_rank.items():
            versions.setdefault(entry.signature, (entry, []))[1].append(snapshot)
        if len(versions) > 1:
            return sorted(versions.values(), key=lambda version: len(version[1]))
    return []


def _places(snapshots: list[Snapshot]) -> list[Row]:
    """The ranks, grouped by their own line and their collective. The smallest group comes first."""
    groups: dict[tuple[object, ...], Row] = {}
    for snapshot in snapshots:
        line, entry = user_line(snapshot.frames), snapshot.pending
        place = {"user_source": line, "collective": entry and str(entry)}
        key = (*place.values(), entry and (entry.group, entry.number))
        number = {"number": entry and entry.number, "frames": snapshot.frames}
        groups.setdefault(key, {"ranks": [], **place, **number})["ranks"].append(snapshot.rank)
    return sorted(groups.values(), key=lambda group: len(group["ranks"]))


def _ranks(snapshots: list[Snapshot]) -> str:
    numbers = ", ".join(str(snapshot.rank) for snapshot in snapshots[:8])
    more = f" and {len(snapshots) - 8} more" if len(snapshots) > 8 else ""
    return f"rank{'s' * (len(snapshots) > 1)} {numbers}{more}"

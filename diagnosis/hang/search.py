"""Which rank a hang is due to, from each rank's stack and its record of collectives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from debug_agent.diagnosis.crash.search import first_to_die, left_before
from debug_agent.diagnosis.finding import Doubt, Finding
from debug_agent.diagnosis.hang.evidence import Hang, Place, Stall, Unsure
from debug_agent.diagnosis.process import Collective, Process
from debug_agent.diagnosis.run import Run
from debug_agent.diagnosis.wording import ranks
from debug_agent.protos.processes import line_of, user_line

_IN_A_COLLECTIVE = ("/torch/distributed/", "/torch/nn/parallel/")
_MAYBE_WAITING = (*_IN_A_COLLECTIVE, "/torch/autograd/", "/jax/_src/")
_DEFAULT_GROUP = "0"


@dataclass(eq=False)
class Snapshot:
    """One rank's stack and collectives at the time of the hang."""

    rank: int
    step: int
    frames: Sequence[str]
    stall: Stall
    failed: bool = False
    """Whether the rank raised in its last collective, which the record then marks as done."""

    @property
    def collectives(self) -> Sequence[Collective]:
        return self.stall.collectives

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
        return self.failed or self.pending is not None or (by_stack and not self.stall.silent)

    def has_not_entered(self, other: Collective | None) -> bool:
        if other is None:
            return False
        own = [entry.number for entry in self.collectives if entry.group == other.group]
        return max(own, default=0) < other.number and bool(own or other.group == _DEFAULT_GROUP)


def find(run: Run) -> Iterator[Finding]:
    stalls = [found for found in run.reported if isinstance(found.evidence, Stall)]
    hangs = [
        _merged(run, [stall for stall in stalls if stall.rule == rule])
        for rule in dict.fromkeys(stall.rule for stall in stalls)
    ]
    yield from hangs
    dead = first_to_die(run.processes)
    if dead and not any(hang.attempt == dead.attempt for hang in hangs):
        yield from _before_death(run, dead)


def _merged(run: Run, stalls: list[Finding]) -> Finding:
    """One stuck rank stalls all, so a rule's first firings on all ranks make one fault."""
    first = stalls[0]
    soon = [s for s in stalls if s.attempt == first.attempt and s.step <= first.step + 1]
    own = {stall.rank: stall for stall in reversed(soon)}
    snapshots = [
        Snapshot(rank, stall.step, stall.frames, stall.evidence)
        for rank, stall in sorted(own.items())
        if isinstance(stall.evidence, Stall)
    ]
    # What follows the semicolon in a message is about the rank that has sent it.
    shared = replace(first, site=None, phase=None, message=first.message.partition(";")[0])
    hang = _diagnose(run, shared, snapshots)
    if (report := own.get(hang.rank)) is None or _mismatch(snapshots):
        return hang  # the last site says nothing about a mismatch
    hang = replace(hang, site=report.site, phase=report.phase, message=report.message)
    return replace(hang, seq=report.seq, time=report.time)


def _before_death(run: Run, dead: Process) -> Iterator[Finding]:
    """The hang that ended in this death, if it was a collective's time-out or mismatch."""
    peers = [process for process in run.processes if process.attempt == dead.attempt]
    snapshots = [_from_ending(peer) for peer in peers if peer.is_dead and peer.frames]
    # NCCL's watchdog aborts the process, and raises nothing.
    aborted = dead.state == "killed" and dead.signal in ("SIGABRT", None)
    gave_up = dead.timed_out or (aborted and _from_ending(dead).pending is not None)
    mismatched = (aborted or dead.failed_in_a_collective) and _mismatch(snapshots)
    if snapshots and (gave_up or mismatched) and not left_before(dead, peers):
        message = f"rank {dead.rank} then ended while it was in a collective"
        found = Finding("stall", message, Stall(), attempt=dead.attempt, seq=dead.seq)
        yield _diagnose(run, found, snapshots)


def _from_ending(process: Process) -> Snapshot:
    stall, failed = Stall(collectives=process.collectives), process.failed_in_a_collective
    return Snapshot(process.rank, process.step, process.frames, stall, failed)


def _diagnose(run: Run, found: Finding, snapshots: list[Snapshot]) -> Finding:
    """Blames the ranks with the rarest call if collectives do not match. Otherwise it blames a rank
    that is not waiting, then one that has reported nothing, then the one that is furthest behind.
    """
    pending = {snapshot.pending for snapshot in snapshots}
    behind = [s for s in snapshots if any(map(s.has_not_entered, pending))]
    culprit = min(snapshots, key=lambda s: (s.is_waiting, s not in behind, s.step, s.stall.visits))
    seconds = culprit.stall.watched_seconds
    known = run.values("SELECT DISTINCT rank FROM events WHERE attempt = ?", found.attempt)
    absent = sorted(set(known) - {snapshot.rank for snapshot in snapshots})
    awaited = min(filter(None, (s.pending for s in snapshots if s is not culprit)), default=None)
    cause = f"Rank {culprit.rank} stopped making progress at step {culprit.step}"
    doubts: list[Unsure] = []
    op: str | None = None
    if sides := _mismatch(snapshots):
        (entry, odd), *_ = sides
        culprit, op = odd[0], entry.op
        calls = ", while ".join(f"{_ranks(members)} called {call}" for call, members in sides[:3])
        cause = f"The ranks' collectives do not match at step {culprit.step}: {calls}"
    elif culprit.is_waiting and absent:
        awaited, culprit = culprit.pending, Snapshot(absent[0], culprit.step, [], Stall())
        op = awaited.op if awaited else None
        cause = f"The others wait for rank {culprit.rank}, which has reported nothing"
        doubts = [Unsure.NO_REPORT]
    elif culprit.is_waiting and len(snapshots) > 1:
        cause = f"Every rank is waiting at step {culprit.step}; rank {culprit.rank} is the last"
        doubts = [Unsure.ALL_WAIT]
    elif awaited is not None:
        op, waiting = awaited.op, [snapshot for snapshot in snapshots if snapshot.pending]
        cause = (
            f"Rank {culprit.rank} is late at step {culprit.step}: "
            f"it has not reached the {op} that {_ranks(waiting)} entered"
        )
    if seconds is not None:
        cause, doubts = _seen_by_attach(culprit, snapshots, seconds)
    elif culprit.stall.silent and not culprit.frames:
        doubts.append(Unsure.NO_STACK)
    evidence = Hang(
        conclusion=cause,
        mismatch=bool(sides),
        places=_places(snapshots),
        waiting=[snapshot.rank for snapshot in snapshots if snapshot is not culprit],
        threads=culprit.stall.threads,
        watched_seconds=seconds,
    )
    return replace(
        found,
        evidence=evidence,
        doubts=tuple(map(Doubt, doubts)),
        op=op,
        frames=culprit.frames,
        source=line_of(culprit.frames[0]) if culprit.frames else None,
        rank=culprit.rank,
        step=culprit.step,
    )


def _seen_by_attach(
    culprit: Snapshot, snapshots: list[Snapshot], seconds: float
) -> tuple[str, list[Unsure]]:
    waiting = [snapshot for snapshot in snapshots if snapshot.is_waiting]
    cause = f"Rank {culprit.rank} made no progress in the {seconds:g} s that it was watched"
    doubts = [Unsure.MAY_BE_SLOW]
    if len(waiting) == len(snapshots) > 1:
        cause = f"Every rank was waiting for the {seconds:g} s that they were watched"
        doubts.append(Unsure.NO_CULPRIT)
    elif waiting and len(snapshots) > 1:
        cause += f", and held up {_ranks(waiting)}"
    return cause, doubts if culprit.frames else [*doubts, Unsure.NO_PY_SPY]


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


def _places(snapshots: list[Snapshot]) -> list[Place]:
    """The ranks, grouped by their own line and their collective. The smallest group comes first."""
    groups: dict[tuple[object, ...], Place] = {}
    for snapshot in snapshots:
        line, entry = user_line(snapshot.frames), snapshot.pending
        call, number = (str(entry), entry.number) if entry else (None, None)
        new = Place([], line, call, number, snapshot.frames)
        key = line, call, number, entry and entry.group
        groups.setdefault(key, new).ranks.append(snapshot.rank)
    return sorted(groups.values(), key=lambda place: len(place.ranks))


def _ranks(snapshots: list[Snapshot]) -> str:
    return ranks([snapshot.rank for snapshot in snapshots], most=8)

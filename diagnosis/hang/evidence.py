"""One rank's report that it is stuck, and the conclusion from the reports of all ranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from debug_agent.diagnosis.finding import Evidence, Finding
from debug_agent.diagnosis.process import Collective
from debug_agent.diagnosis.wording import abridged, ranks

MAX_PLACES = 8


class Unsure(Enum):
    NO_REPORT = "it may have died, left, or be in native code that holds the GIL"
    ALL_WAIT = "every rank is waiting; this one came the least far"
    NO_STACK = "its stack is unknown; with py-spy on PATH, the agent reads it from outside"
    # The rest are for a hang that `debug-agent attach` has found.
    MAY_BE_SLOW = "it may only be slow, and its step is unknown; `attach --wait` watches for longer"
    NO_CULPRIT = "which rank is to blame is unknown; compare their lines"
    NO_PY_SPY = "its stack is unknown; install py-spy, and attach again"


@dataclass(frozen=True, kw_only=True)
class Stall(Evidence):
    tensor: str | None = None
    """The kind of the last tensor that the rule saw."""
    visits: int = 0
    """How many tensors the rule's sites have had in the step."""
    silent: bool = False
    """Whether the rank could not report, and was read from outside."""
    threads: Mapping[str, Sequence[str]] = field(default_factory=dict)
    collectives: Sequence[Collective] = ()
    watched_seconds: float | None = None
    """Set by `debug-agent attach`, which has the stacks, but neither steps nor collectives."""

    @property
    def stands_alone(self) -> bool:
        return False


class Place(NamedTuple):
    """The ranks that are at one line, and in one collective."""

    ranks: list[int]
    user_source: str | None
    collective: str | None
    number: int | None
    frames: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Hang(Evidence):
    conclusion: str = field(repr=False)
    mismatch: bool
    places: Sequence[Place]
    waiting: Sequence[int]
    threads: Mapping[str, Sequence[str]]
    watched_seconds: float | None = None

    def cause(self, found: Finding) -> str:
        return self.conclusion

    def lines(self, found: Finding) -> Iterator[str]:
        yield from super().lines(found)
        for place in self.places[:MAX_PLACES] if self.waiting else ():
            who, line = ranks(place.ranks).capitalize(), place.user_source or "an unknown line"
            call = f", in collective {place.number}, {place.collective}" if place.collective else ""
            yield f"{who}: at {line}{call}."
        if self.waiting and not self.mismatch:
            yield f"Ranks that are waiting: {abridged(self.waiting)}."

    def remedy(self, found: Finding) -> str:
        if self.mismatch:
            return "look for a collective under `if rank == ...`, or for unequal numbers of batches"
        patience = "; if it is only slow, raise `after`" if self.watched_seconds is None else ""
        return f"read the stack for what the rank waits for{patience}"

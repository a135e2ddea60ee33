"""Tells a run's latest attempt from earlier ones, after a restart or a rerun under one name."""

from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from debug_agent.agent.analysis.why.run import RunReader
from debug_agent.diagnosis.finding import Doubt, Finding

_ROWS = " UNION ALL ".join(
    f"SELECT attempt, rank, time FROM {table}" for table in ("events", "notes", "stats")
)
# A process that died before its first record has only its ending. The agent's other rows about a
# process may be later than its end.
_ROWS += " UNION ALL SELECT attempt, rank, time FROM processes WHERE event IN ('crashed', 'killed')"

# Attempts are counted for each rank, so their numbers differ when the number of ranks has changed.
# A rank's last process belongs to the latest attempt unless it ended before that began. It is
# the last by time: a host that was cut off from the store numbers its processes when it is back.
_LATEST = f"""
    WITH lives AS (
        SELECT attempt, rank, min(time) AS began, max(time) AS ended FROM ({_ROWS})
        WHERE attempt IS NOT NULL AND rank IS NOT NULL GROUP BY attempt, rank
        QUALIFY row_number() OVER (PARTITION BY rank ORDER BY began DESC, attempt DESC) = 1
    ), newest AS (FROM lives QUALIFY attempt = max(attempt) OVER ())
    SELECT attempt, rank FROM lives
    WHERE attempt IN (SELECT attempt FROM newest) OR ended >= (SELECT min(began) FROM newest)
"""
_MISNUMBERED = f"""
    SELECT attempt, rank FROM ({_ROWS})
    WHERE attempt IS NOT NULL AND rank IS NOT NULL GROUP BY attempt, rank
    QUALIFY row_number() OVER (PARTITION BY rank ORDER BY attempt)
        <> row_number() OVER (PARTITION BY rank ORDER BY min(time), attempt)
    ORDER BY rank
"""


class Unsure(Enum):
    OUT_OF_ORDER = (
        "rank {}'s attempts reached the store out of order, as when its host was cut off, "
        "so it may be compared with the other ranks of another attempt"
    )


class LatestAttempt(NamedTuple):
    number: int
    processes: set[tuple[int, int]]
    """The (attempt, rank) of each process in the latest attempt."""

    @property
    def scope(self) -> str:
        tests = []
        for number in sorted({attempt for attempt, _ in self.processes}):
            ranks = ", ".join(str(rank) for attempt, rank in self.processes if attempt == number)
            tests.append(f"(attempt = {number} AND rank IN ({ranks}))")
        return f"({' OR '.join(tests) or 'false'})"


def latest_attempt(run: RunReader) -> LatestAttempt | None:
    """None for a run that was started once."""
    if not (number := run.values(f"SELECT max(attempt) FROM ({_ROWS})")[0]):
        return None
    return LatestAttempt(number, set(run.rows(_LATEST)))


def latest(run: RunReader) -> RunReader:
    """A reader whose scope is the latest attempt."""
    attempt = latest_attempt(run)
    return run if attempt is None else RunReader(run.store, run.name, attempt.scope)


def with_misnumbered_doubted(run: RunReader, faults: list[Finding]) -> list[Finding]:
    """Adds a doubt to the faults of attempts that are not numbered in the order of their starts."""
    for attempt, rank in run.rows(_MISNUMBERED) if faults else ():
        doubt = Doubt(Unsure.OUT_OF_ORDER, (rank,))
        faults = [
            replace(fault, doubts=(*fault.doubts, doubt)) if fault.attempt == attempt else fault
            for fault in faults
        ]
    return faults

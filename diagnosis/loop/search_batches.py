"""Data-parallel ranks whose first batches have the same checksums."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from debug_agent.diagnosis.finding import Finding
from debug_agent.diagnosis.loop.evidence import Mistake
from debug_agent.diagnosis.run import Run


@dataclass(frozen=True, kw_only=True)
class SameBatches(Mistake):
    check: str | None = "same_batch"
    advice: str = "give each its own data, as with DistributedSampler"
    ranks: Sequence[int]

    def notice(self, found: Finding) -> str:
        return f"{found.message}; {self.advice}"


def find(run: Run) -> Iterator[Finding]:
    sql = f"""
        SELECT attempt, min(step), list(DISTINCT rank ORDER BY rank) AS ranks FROM events
        WHERE kind = 'batches' AND {run.scope} GROUP BY attempt, details
        HAVING len(ranks) > 1 ORDER BY attempt, ranks LIMIT 1
    """
    for attempt, step, ranks in run.rows(sql):
        yield Finding(
            "training_loop",
            f"{len(ranks)} data-parallel ranks get the same batches",
            SameBatches(ranks=ranks),
            is_fault=False,
            attempt=attempt,
            rank=ranks[0],
            step=step,
        )

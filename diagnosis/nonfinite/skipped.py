"""Steps whose gradients overflowed and were discarded, as a loss scaler is meant to do."""

from collections.abc import Iterator
from typing import NamedTuple

from debug_agent.diagnosis.finding import Finding
from debug_agent.diagnosis.run import Run
from debug_agent.diagnosis.wording import abridged


class Skipped(NamedTuple):
    steps: list[int]
    by: str
    """Empty if GradScaler has skipped them all."""

    def lines(self, fault: Finding | None) -> Iterator[str]:
        if not (steps := abridged([n for n in self.steps if not fault or n != fault.step])):
            return
        if self.by and fault and fault.kind in ("nan", "inf"):
            # Nothing shows that a scaler did it: the fault may have come again.
            yield f"The program also discarded gradients that were not finite, in steps {steps}."
        else:
            yield f"Expected: {self.by or 'GradScaler'} skipped steps {steps}."


def skipped_steps(run: Run) -> Skipped:
    sql = """
        SELECT step, bool_or(cause != 'GradScaler') FROM events WHERE kind = 'skipped'
        GROUP BY step ORDER BY step
    """
    by_another = dict(run.rows(sql))
    by = "the program's own loss scaler" if any(by_another.values()) else ""
    return Skipped(list(by_another), by)

"""Lines that `[explain]` has seen compile again after the first step, with or without a rule."""

from dataclasses import dataclass

from debug_agent.diagnosis.run import Run

MIN_RECOMPILES = 3

_REPEATS = f"""
    WITH later AS (
        SELECT *, split_part(coalesce(frames, ''), chr(10), 1) AS place FROM events
        WHERE kind IN ('compilation', 'config')
        QUALIFY kind = 'compilation' AND step > min(step) OVER (PARTITION BY attempt, rank)
    ), ranks AS (
        SELECT rank, place, sum(count)::BIGINT AS count, arg_max(cause, time) AS cause,
            arg_max(message, time) AS message
        FROM later GROUP BY rank, place HAVING sum(count) >= {MIN_RECOMPILES}
    )
    SELECT place, count, cause, message FROM ranks
    QUALIFY row_number() OVER (PARTITION BY place ORDER BY count DESC, rank) = 1
    ORDER BY count DESC LIMIT 10
"""


@dataclass(frozen=True)
class Repeat:
    place: str
    count: int
    cause: str
    message: str

    def __str__(self) -> str:
        where = self.place or "an unknown line"
        return f"Compiled {self.count} more times at {where}: {self.message}"


def repeats(run: Run) -> list[Repeat]:
    return run.records(Repeat, _REPEATS)

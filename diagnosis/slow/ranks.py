"""Ranks whose traced sites take longer than those of the other ranks."""

from typing import NamedTuple

from debug_agent.diagnosis.run import Run

SLOW = 1.25
MIN_STEPS = 5
MIN_LOST_NS = 50_000_000
MIN_STANDARD_ERRORS = 2

# A rank is slow if its usual times, summed over its sites, exceed those of the median rank by a
# large factor, by enough time to matter, and by more than chance explains. The standard error of a
# median is about the distance between the quartiles over the root of the number of samples.
# Nested spans count more than once, but alike on every rank.
SLOW_RANKS = f"""
    WITH sites AS (
        SELECT attempt, rank, site, phase, count(DISTINCT step) AS steps, count(*) AS spans,
            quantile_disc(duration_ns::DOUBLE, [0.25, 0.5, 0.75]) AS quartiles,
            quartiles[2] AS usual, (quartiles[3] - quartiles[1]) / sqrt(steps) AS error
        FROM spans GROUP BY attempt, rank, site, phase HAVING steps >= {MIN_STEPS}
    ), compared AS (
        SELECT *, quantile_disc(usual, 0.5) OVER alike AS others,
            quantile_disc(error, 0.5) OVER alike AS others_error
        FROM sites WINDOW alike AS (PARTITION BY attempt, site, phase)
    )
    SELECT rank, sum(usual) / sum(others) AS ratio FROM compared GROUP BY rank
    HAVING ratio > {SLOW} AND isfinite(ratio)
        AND sum((usual - others) * spans) >= {MIN_LOST_NS}
        AND sum(usual - others) > {MIN_STANDARD_ERRORS} * sum(error + others_error)
    ORDER BY ratio DESC LIMIT 20
"""


class SlowRank(NamedTuple):
    rank: int
    ratio: float

    def __str__(self) -> str:
        return f"Slow: rank {self.rank} takes {self.ratio:.2f} times the median rank."


def slow_ranks(run: Run) -> list[SlowRank]:
    return run.records(SlowRank, SLOW_RANKS)

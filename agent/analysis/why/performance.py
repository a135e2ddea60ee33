"""Findings that are not faults: skipped steps, slow ranks and repeated compilations."""

from debug_agent.agent.analysis.why.run import Row, RunReader

SLOW = 1.25
MIN_STEPS = 5
MIN_LOST_NS = 50_000_000
MIN_STANDARD_ERRORS = 2
MIN_RECOMPILES = 3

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

RECOMPILES = f"""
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


def skipped_steps(run: RunReader) -> list[int]:
    sql = "SELECT DISTINCT step FROM events WHERE kind = 'skipped' ORDER BY step"
    return [row["step"] for row in run.rows(sql)]


def skipped_by(run: RunReader) -> str:
    sql = "SELECT 1 FROM events WHERE kind = 'skipped' AND cause != 'GradScaler' LIMIT 1"
    return "the program's own loss scaler" if run.rows(sql) else ""


def slow_ranks(run: RunReader) -> list[Row]:
    return run.rows(SLOW_RANKS)


def recompiles(run: RunReader) -> list[Row]:
    return run.rows(RECOMPILES)

"""What is no single fault, but worth knowing: skipped steps, slow ranks, repeated compilations."""

from debug_agent.agent.analysis.why.run import Row, Run

SLOW = 1.25
MIN_STEPS = 5
MIN_RECOMPILES = 3

# Nested spans count more than once, but alike on every rank.
SLOW_RANKS = f"""
    WITH sites AS (
        SELECT rank, site, approx_quantile(duration_ns, 0.5) AS usual FROM spans
        GROUP BY rank, site HAVING count(DISTINCT step) >= {MIN_STEPS}
    ), compared AS (
        SELECT *, quantile_disc(usual, 0.5) OVER (PARTITION BY site) AS others FROM sites
    )
    SELECT rank, sum(usual) / sum(others) AS ratio FROM compared
    GROUP BY rank HAVING ratio > {SLOW} AND isfinite(ratio) ORDER BY ratio DESC LIMIT 20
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


def skipped_steps(run: Run) -> list[int]:
    sql = "SELECT DISTINCT step FROM events WHERE kind = 'skipped' ORDER BY step"
    return [row["step"] for row in run.rows(sql)]


def slow_ranks(run: Run) -> list[Row]:
    return run.rows(SLOW_RANKS)


def recompiles(run: Run) -> list[Row]:
    return run.rows(RECOMPILES)

"""Executions, compilations and graph breaks, grouped by cause and by the user's line."""

from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import CachedRun, Json

MOST_GROUPS = 100

_KINDS = "('compilation', 'execution', 'graph_break')"
_NOT_THE_USERS = r"/(site|dist)-packages/|/lib/python3[.0-9]*t?/|^<|^\([0-9]+ library frames\)|^$"

# Repeats of an explanation are stored later, as one row with a count. The last such row is written
# at exit, when the step counter has usually moved on to a step that never runs. So if nothing else
# shows that a process ran its last step, repeats stored at that step belong to the step before.
_DATED = f"""
    WITH explained AS (
        SELECT *, row_number() OVER (
            PARTITION BY attempt, rank, kind, cause, message, frames, graph ORDER BY seq
        ) > 1 AS is_repeat, max(step) OVER (PARTITION BY attempt, rank) AS last_stored
        FROM events WHERE kind IN {_KINDS}
    ), ran AS (
        SELECT attempt, rank, max(step) AS last_seen FROM (
            SELECT attempt, rank, step FROM explained WHERE NOT is_repeat
            UNION ALL SELECT attempt, rank, step FROM stats
            UNION ALL SELECT attempt, rank, step FROM spans
        ) GROUP BY attempt, rank
    )
    SELECT * REPLACE (step - (step = last_stored AND step > last_seen)::INT AS step),
        string_split(coalesce(frames, ''), chr(10)) AS stack
    FROM explained JOIN ran USING (attempt, rank)
"""


def graphs(run: CachedRun, query: Query) -> Json:
    """`total` and `groups` are those of a group's kind, including any that are left out.

    `line` is the innermost frame, and `user_line` the innermost outside installed packages.
    If a group has `repeats`, its `last` step is approximate.
    """
    sql = f"""
        SELECT *, sum(count) OVER same_kind AS total, count(*) OVER same_kind AS groups FROM (
            SELECT kind, cause, stack[1] AS line,
                [frame FOR frame IN stack IF NOT regexp_matches(frame, $library)][1] AS user_line,
                sum(count) AS count, sum(duration_ns) AS duration_ns,
                count(DISTINCT graph) AS graphs, min(step) AS first, max(step) AS last,
                bool_or(is_repeat) AS repeats, list(DISTINCT rank ORDER BY rank) AS ranks,
                count(DISTINCT message) AS messages,
                arg_max(message, time) AS message, arg_max(frames, time) AS frames
            FROM ({_DATED}) WHERE {query.condition()}
            GROUP BY kind, cause, line, user_line
        )
        WINDOW same_kind AS (PARTITION BY kind)
        QUALIFY row_number() OVER (same_kind ORDER BY count DESC, first) <= {MOST_GROUPS}
        ORDER BY kind, count DESC, first, cause, line, user_line
    """
    groups = run.rows(sql, {"library": _NOT_THE_USERS})
    any_stored = bool(groups or run.rows(f"SELECT 1 FROM events WHERE kind IN {_KINDS} LIMIT 1"))
    return {"groups": groups, "any_stored": any_stored}

"""Executions, compilations and graph breaks, grouped by cause and by the user's line."""

from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import Json, Run

MOST_GROUPS = 100


def graphs(run: Run, query: Query) -> Json:
    """`total` and `groups` are those of a group's kind, including any that are left out."""
    sql = f"""
        SELECT *, sum(count) OVER same_kind AS total, count(*) OVER same_kind AS groups FROM (
            SELECT kind, cause, split_part(coalesce(frames, ''), chr(10), 1) AS line,
                sum(count) AS count, sum(duration_ns) AS duration_ns,
                count(DISTINCT graph) AS graphs, min(step) AS first, max(step) AS last,
                list(DISTINCT rank ORDER BY rank) AS ranks,
                arg_max(message, time) AS message, arg_max(frames, time) AS frames
            FROM events
            WHERE kind IN ('compilation', 'execution', 'graph_break') AND {query.condition()}
            GROUP BY kind, cause, line
        )
        WINDOW same_kind AS (PARTITION BY kind)
        QUALIFY row_number() OVER (same_kind ORDER BY count DESC, first) <= {MOST_GROUPS}
        ORDER BY kind, count DESC, first, cause, line
    """
    return {"groups": run.rows(sql)}

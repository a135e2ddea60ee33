"""Config edits and rule firings, for the step axis."""

from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import Json, Run

MOST_MARKS = 100


def marks(run: Run, query: Query) -> list[Json]:
    """What several ranks report at one step is one mark. Firings go before edits if many."""
    sql = f"""
        SELECT kind, step, cause, arg_min(message, (rank, seq)) AS message,
            arg_min(site, (rank, seq)) AS site, list(DISTINCT rank ORDER BY rank) AS ranks
        FROM (
            FROM events WHERE kind IN ('config', 'rule')
            -- The config that a process starts with is no edit.
            QUALIFY kind = 'rule' OR seq > min(seq) OVER (PARTITION BY kind, attempt, rank)
        )
        WHERE {query.condition()}
        GROUP BY kind, step, cause ORDER BY kind DESC, step, cause LIMIT {MOST_MARKS}
    """
    return sorted(run.rows(sql), key=lambda mark: (mark["step"], mark["kind"]))

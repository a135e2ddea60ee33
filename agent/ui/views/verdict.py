"""The first screen: what `why` says, beside the heat map and the noted numbers."""

from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import Json, Run
from debug_agent.agent.ui.views.heatmap import heatmap

MOST_SITES = 40
MOST_NOTES = 6
MOST_POINTS = 500


def verdict(run: Run, query: Query) -> Json:
    fault = run.verdict["fault"] or {}
    tensor = fault["tensor"] if fault.get("tensor") in run.tensors() else None
    return (
        run.verdict
        | _notes(run, query)
        | {
            "charted": bool(fault.get("site") and run.tensors(fault["site"])),
            "heatmap": heatmap(run, query.but(tensor=tensor), most=MOST_SITES),
        }
    )


def _notes(run: Run, query: Query) -> Json:
    """Losses first. A point is the finite value that is furthest from 0, over steps and ranks."""
    sql = f"""
        SELECT key, min(step) AS first, max(step) AS last FROM notes WHERE number IS NOT NULL
        GROUP BY key ORDER BY key NOT ILIKE '%loss%', min(seq) LIMIT {MOST_NOTES}
    """
    if not (found := run.rows(sql)):
        return {"notes": [], "bucket": 1}
    first, last = min(row["first"] for row in found), max(row["last"] for row in found)
    bucket = query.bucket(first, last, MOST_POINTS)
    sql = f"""
        SELECT key, list(start ORDER BY start) AS steps, list(value ORDER BY start) AS values,
            list(flag ORDER BY start) AS flags
        FROM (
            SELECT key, step // {bucket} * {bucket} AS start,
                arg_max(number, abs(number)) FILTER (isfinite(number)) AS value,
                max(CASE WHEN isnan(number) THEN 2 WHEN isinf(number) THEN 1 ELSE 0 END) AS flag
            FROM notes WHERE list_contains($keys, key) AND number IS NOT NULL
                AND {query.condition()}
            GROUP BY key, start
        ) GROUP BY key ORDER BY list_position($keys, key)
    """
    return {"notes": run.rows(sql, {"keys": [row["key"] for row in found]}), "bucket": bucket}

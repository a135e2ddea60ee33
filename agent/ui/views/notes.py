"""What the program noted with `adapters.note`, for the first screen."""

from collections import defaultdict

from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import CachedRun, Json

MOST_CHARTS = 48
MOST_POINTS = 500

_KEYS = """
    SELECT key, min(step) AS first, max(step) AS last FROM notes WHERE number IS NOT NULL
    GROUP BY key ORDER BY key IS DISTINCT FROM ?, key NOT ILIKE '%loss%', min(seq), key
"""


def notes(run: CachedRun, query: Query) -> Json:
    """The key that `note` names comes first, then losses. `uncharted` are the keys beyond those.

    `note_ranges` has a line for each key and attempt, with the least and the largest finite value
    of each pool of steps and ranks.
    """
    found = run.rows(_KEYS, [query.get("note")])
    keys, found = [row["key"] for row in found], found[:MOST_CHARTS]
    first = min((row["first"] for row in found), default=0)
    bucket = query.bucket(first, max((row["last"] for row in found), default=0), MOST_POINTS)
    sql = f"""
        SELECT key, attempt,
            step // {bucket} * {bucket} AS start,
            min(number) FILTER (isfinite(number)) AS low,
            max(number) FILTER (isfinite(number)) AS high,
            max(CASE WHEN isnan(number) THEN 2 WHEN isinf(number) THEN 1 ELSE 0 END) AS flag
        FROM notes WHERE list_contains($keys, key) AND number IS NOT NULL AND {query.condition()}
        GROUP BY key, attempt, start ORDER BY list_position($keys, key), attempt, start
    """
    lines: defaultdict[tuple[str, int], list[Json]] = defaultdict(list)
    for point in run.rows(sql, {"keys": keys[:MOST_CHARTS]}) if keys else ():
        lines[point["key"], point["attempt"]].append(point)
    return {
        "note_ranges": [
            {"key": key, "attempt": attempt} | _lists(points)
            for (key, attempt), points in lines.items()
        ],
        "bucket": bucket,
        "noted": len(keys),
        "uncharted": keys[MOST_CHARTS:],
        "texts": _texts(run, query),
    }


def _lists(points: list[Json]) -> Json:
    columns = {"lows": "low", "values": "high", "steps": "start", "flags": "flag"}
    return {name: [point[column] for point in points] for name, column in columns.items()}


def _texts(run: CachedRun, query: Query) -> list[Json]:
    """The latest text note for each key."""
    sql = f"""
        SELECT key, text, step, rank, count(*) OVER (PARTITION BY key) AS count FROM notes
        WHERE number IS NULL AND text IS NOT NULL AND {query.condition()}
        QUALIFY row_number() OVER (
            PARTITION BY key ORDER BY attempt DESC, step DESC, rank, seq DESC) = 1
        ORDER BY key
    """
    return run.rows(sql)

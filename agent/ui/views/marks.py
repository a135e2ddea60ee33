"""Config edits and rule firings, for the step axis."""

from functools import cache, partial

from debug_agent.agent.ui import configs
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import CachedRun, Json

MOST_MARKS = 100


def marks(run: CachedRun, query: Query) -> list[Json]:
    """The marks to draw. Ranks that report the same event at one step share a mark.

    `total` counts all marks. Beyond `MOST_MARKS`, each site's first message has priority over other
    ranks' messages for that site, and firings have priority over edits.
    """
    sql = f"""
        SELECT kind, attempt, step, cause, message, site, min(seq) AS seq,
            list(DISTINCT rank ORDER BY rank) AS ranks, count(*) OVER () AS total,
            arg_min(config, rank) AS config, arg_min(previous, rank) AS previous
        FROM (
            SELECT *, lag(config) OVER process AS previous FROM events
            WHERE kind IN ('config', 'rule')
            WINDOW process AS (PARTITION BY kind, attempt, rank ORDER BY seq)
            -- The config that a process starts with is no edit.
            QUALIFY kind = 'rule' OR row_number() OVER process > 1
        )
        WHERE {query.condition()}
        GROUP BY kind, attempt, step, cause, message, site
        ORDER BY row_number() OVER (
            PARTITION BY kind, attempt, step, cause, site ORDER BY min(seq), min(rank)
        ), kind DESC, attempt, step, min(seq), min(rank) LIMIT {MOST_MARKS}
    """
    found, load = run.rows(sql), cache(partial(configs.load, run.store))
    for mark in found:
        if mark["kind"] == "config":
            before, after = load(mark["previous"]), load(mark["config"])
            mark["changes"] = (
                None if before is None or after is None else configs.changes(before, after)
            )
    return sorted(found, key=lambda m: (m["attempt"], m["step"], m["kind"], m["seq"], m["ranks"]))

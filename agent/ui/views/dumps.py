"""The list of a run's dumps, or one of them."""

import math
from contextlib import suppress

from debug_agent.agent.errors import AgentError, StoreError
from debug_agent.agent.ui import arrays, patterns
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import CachedRun, Json

MOST_DUMPS = 200
MOST_VALUES_COUNTED = 1 << 26
"""The most tensor elements that one request reads to count NaN and inf in dumps without
statistics."""

_SHOWN = (
    *("id", "site", "tensor", "path", "phase", "call"),
    *("attempt", "step", "rank", "dtype", "shape", "rule"),
)
_TENSOR = "attempt, rank, step, site, tensor, path, phase, call, place"

# A dump's row has no counts, so they come from the statistics of the same tensor, if it has any.
_LISTED = f"""
    WITH chosen AS (
        SELECT *, coalesce(shard."offset", []) AS place FROM dumps WHERE {{condition}}
    ), counted AS (
        SELECT {_TENSOR}, max(nan) AS nan, max(inf) AS inf
        FROM (SELECT *, coalesce(shard."offset", []) AS place FROM stats)
        SEMI JOIN chosen USING ({_TENSOR})
        GROUP BY ALL HAVING min(nan) = max(nan) AND min(inf) = max(inf)
    )
    SELECT *, count(*) OVER () AS total, count(nan) OVER () AS measured
    FROM chosen LEFT JOIN counted USING ({_TENSOR})
    ORDER BY CASE WHEN nan + inf > 0 THEN [attempt, step, seq] END NULLS LAST,
        rule IS NULL, attempt DESC, step DESC, rank, seq
    LIMIT {{most}}
"""


def dumps(run: CachedRun, query: Query) -> Json:
    if (name := query.get("id")) is None:
        return listing(run, query)
    rows = run.rows("SELECT * FROM dumps WHERE id = ?", [name])
    if not rows:
        raise StoreError(f"run {run.name} has no dump {name!r}; see [store] max_bytes")
    row, note = rows[0], None
    try:
        array = run.store.load(row)
    except StoreError:
        if row["shard"] is None:
            raise
        array = run.store.load(row, whole=False)
        note = f"Only the shard at {row['shard']['offset']} is shown; not all others are stored."
    summary = arrays.summary(array)
    usual = arrays.default_index(array.shape, summary["first_nonfinite"])
    try:
        plane = arrays.plane(array, query.get("index") or usual) if array.size else None
        mistake = None
    except AgentError as error:  # a mistake in the Slice field should not hide the dump
        plane, mistake = arrays.plane(array, usual), str(error)
    return {
        "dump": {column: row[column] for column in _SHOWN} | {"shape": list(array.shape)},
        "note": note,
        "summary": summary,
        "slice": plane,
        "bad_index": mistake,
    }


def listing(run: CachedRun, query: Query, most: int = MOST_DUMPS) -> Json:
    """Lists dumps: those with a NaN or inf, earliest first; then those of rules; then the
    latest."""
    known = [row["site"] for row in run.rows("SELECT DISTINCT site FROM dumps ORDER BY site")]
    sites = [name for name in query.matching(known) if query.get("site") in (None, name)]
    condition = f"site IN (SELECT unnest(?::VARCHAR[])) AND {query.condition()}"
    found = _listed(run, condition, sites, most)
    return found | patterns.offers(known, query) | {"any_stored": bool(known)}


def of_the_fault(run: CachedRun) -> list[Json]:
    """The dumps that `why` names, with those that hold a NaN or inf first."""
    if not (names := (run.verdict["fault"] or {}).get("dumps")):
        return []
    found = _listed(run, "id IN (SELECT unnest(?::VARCHAR[]))", names, len(names))
    return list(found["dumps"])


def _listed(run: CachedRun, condition: str, names: list[str], most: int) -> Json:
    """`unchecked` counts the dumps that are left out and might hold a NaN or inf."""
    rows = run.rows(_LISTED.format(condition=condition, most=most), [names])
    total, measured = (rows[0]["total"], rows[0]["measured"]) if rows else (0, 0)
    unmeasured = [row for row in rows if row["nan"] is None]
    _count_from_files(run, unmeasured)
    bad = sorted(filter(_is_bad, rows), key=lambda row: (row["attempt"], row["step"], row["seq"]))
    ordered = [*bad, *(row for row in rows if not _is_bad(row))]
    return {
        "dumps": [{key: row[key] for key in (*_SHOWN, "nan", "inf", "total")} for row in ordered],
        "total": total,
        "unchecked": total - measured - len(unmeasured),
    }


def _is_bad(row: Json) -> bool:
    return bool(row["nan"] or row["inf"])


def _count_from_files(run: CachedRun, rows: list[Json]) -> None:
    """Fills in `nan` and `inf`. They stay None for a dump that is too large, or is gone."""
    room, counts = MOST_VALUES_COUNTED, run.runs.dump_counts
    for row in rows:
        if row["file"] not in counts and (size := math.prod(row["shape"])) <= room:
            room -= size
            with suppress(StoreError):
                counts[row["file"]] = arrays.count_nonfinite(run.store.load(row, whole=False))
        row["nan"], row["inf"] = counts.get(row["file"], (None, None))

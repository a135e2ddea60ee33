"""The list of a run's dumps, or one of them."""

from debug_agent.agent.errors import StoreError
from debug_agent.agent.ui import arrays
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import Json, Run

MOST_DUMPS = 200

_SHOWN = ("id", "site", "tensor", "path", "phase", "call", "step", "rank", "dtype", "shape", "rule")


def dumps(run: Run, query: Query) -> Json:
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
    index = query.get("index") or arrays.default_index(array.shape, summary["first_nonfinite"])
    return {
        "dump": {column: row[column] for column in _SHOWN} | {"shape": list(array.shape)},
        "note": note,
        "summary": summary,
        "slice": arrays.plane(array, index) if array.size else None,
    }


def listing(run: Run, query: Query, most: int = MOST_DUMPS) -> Json:
    """Those that rules took, and then the latest."""
    sites = query.matching(row["site"] for row in run.rows("SELECT DISTINCT site FROM dumps"))
    sql = f"""
        SELECT {", ".join(_SHOWN)}, count(*) OVER () AS total FROM dumps
        WHERE site IN (SELECT unnest(?::VARCHAR[])) AND {query.condition()}
        ORDER BY rule IS NULL, attempt DESC, step DESC, rank, seq LIMIT {most}
    """
    rows = run.rows(sql, [[name for name in sites if query.get("site") in (None, name)]])
    return {"dumps": rows, "total": rows[0]["total"] if rows else 0}

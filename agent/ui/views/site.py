"""One site's curves, a line for each rank."""

from collections import defaultdict

from debug_agent.agent.errors import AgentError
from debug_agent.agent.ui import statistics
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import CachedRun, Json
from debug_agent.agent.ui.views.dumps import listing
from debug_agent.agent.ui.views.histograms import histograms
from debug_agent.agent.ui.views.marks import marks

MOST_LINES = 8
MOST_POINTS = 1000

_ABOUT = """
    SELECT arg_max(type, time) AS type, arg_max(source, time) AS source FROM sites WHERE site = ?
"""


def site(run: CachedRun, query: Query) -> Json:
    """By default, the site of the fault, or else the first."""
    sites = list(dict.fromkeys(series.site for series in run.outline))
    if not sites:
        return {"site": None}
    name = query.get("site")
    if name is None:
        fault = run.verdict["fault"] or {}
        name = fault["site"] if fault.get("site") in sites else sites[0]
    if not (tensors := run.tensors(name)):
        raise AgentError(
            f"run {run.name} has no statistics for the site {name!r}; "
            'give it a probe with actions = ["stats"]'
        )
    tensor = query.get("tensor")
    tensor = tensor if tensor in tensors else tensors[0]
    dumps = listing(run, query.but(site=name, match=None), most=10)
    return {
        "site": name,
        "sites": sites,
        "tensor": tensor,
        "tensors": tensors,
        **run.rows(_ABOUT, [name])[0],
        **curves(run, query, name, tensor),
        "histograms": histograms(run, query, name, tensor),
        "marks": marks(run, query),
        "dumps": dumps["dumps"],
        "total_dumps": dumps["total"],
        "restarted": any(series.last_attempt for series in run.outline),
    }


def curves(run: CachedRun, query: Query, name: str, tensor: str, bucket: int | None = None) -> Json:
    """Each of `lines` has `steps`, `flags` and a list for each statistic.

    Of many ranks, those that went non-finite first are kept.
    """
    series = next(s for s in run.outline if (s.site, s.tensor) == (name, tensor))
    bucket = bucket or query.bucket(series.first, series.last, MOST_POINTS)
    merged = series.sharded and query.choice("shards", ("merged", "apart")) == "merged"
    source = statistics.source(
        f"site = $site AND tensor = $tensor AND {query.condition()}", merged=merged
    )
    pooled = ", ".join(f'{sql} AS "pooled {stat}"' for stat, sql in statistics.POOLED.items())
    sql = f"""
        WITH rows AS MATERIALIZED (
            SELECT attempt, rank, step, path, numel, nan, inf, zeros, min, max, mean, std, l2
            FROM {source}
        ), points AS (
            SELECT attempt, rank, step // {bucket} * {bucket} AS start, {pooled},
                {statistics.FLAG} AS flag
            FROM rows WHERE $path IS NULL OR path = $path GROUP BY attempt, rank, start
        ), lines AS (
            SELECT attempt, rank, count(*) OVER () AS total FROM points GROUP BY attempt, rank
            ORDER BY min(start) FILTER (flag > 0) NULLS LAST, attempt DESC, rank LIMIT {MOST_LINES}
        )
        SELECT *, (SELECT list(DISTINCT path ORDER BY path) FROM rows) AS paths
        FROM points JOIN lines USING (attempt, rank) ORDER BY attempt, rank, start
    """
    parameters = {"site": name, "tensor": tensor, "path": query.get("path")}
    table = run.store.query(sql, parameters, run=run.name)
    lines: defaultdict[tuple[int, int], Json] = defaultdict(lambda: defaultdict(list))
    for point in table.drop_columns(["paths", "total"]).to_pylist():
        line = lines[point["attempt"], point["rank"]]
        line["steps"].append(point["start"])
        line["flags"].append(point["flag"])
        for stat in statistics.POOLED:
            line[stat].append(point[f"pooled {stat}"])
    return {
        "lines": [line | {"attempt": key[0], "rank": key[1]} for key, line in lines.items()],
        "total": table["total"][0].as_py() if lines else 0,
        "paths": table["paths"][0].as_py() if lines else _paths(run, name, tensor),
        "bucket": bucket,
        "sharded": series.sharded,
        "merged": merged,
    }


def _paths(run: CachedRun, name: str, tensor: str) -> list[str]:
    sql = "SELECT DISTINCT path FROM stats WHERE site = ? AND tensor = ? ORDER BY path"
    return [row["path"] for row in run.rows(sql, [name, tensor])]

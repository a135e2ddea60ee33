"""One statistic, for sites by steps."""

from collections.abc import Sequence

import numpy as np

from debug_agent.agent.ui import patterns, statistics
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import CachedRun, Json, Series
from debug_agent.agent.ui.views.marks import marks

MOST_SITES = 300
MOST_COLUMNS = 200


def heatmap(
    run: CachedRun,
    query: Query,
    *,
    most: int = MOST_SITES,
    bucket: int | None = None,
    always: str | None = None,
) -> Json:
    """`values` and `flags` have a row for each of `sites`, and a column for each of `steps`.

    A column pools `bucket` steps from that one on. Steps that no site recorded get no column.
    The site `always` is shown whatever the pattern, and however many others there are.
    """
    stat = query.choice("stat", statistics.POOLED)
    tensors = run.tensors()
    tensor = query.get("tensor") or next(iter(tensors), "output")
    known = _in_order(run, tensor)
    wanted = {*query.matching(known), always}
    matched = [series for name, series in known.items() if name in wanted]
    shown = _choose_sites(matched, most, always)
    answer: Json = {"stat": stat, "tensor": tensor} | patterns.offers(list(known), query)
    answer |= {"tensors": tensors, "matched": len(matched), "marks": marks(run, query)}
    answer["restarted"] = any(series.last_attempt for series in run.outline)
    answer["several_ranks"] = any(series.last_rank for series in shown)
    if not shown:
        return answer | {"sites": [], "steps": [], "values": [], "flags": [], "bucket": 1}

    bucket = bucket or bucket_for(shown, query)
    names = [series.site for series in shown]
    condition = f"tensor = $tensor AND {query.condition()}"
    if len(shown) < len(known):
        condition += " AND site IN (SELECT unnest($sites))"
    merged = stat not in statistics.SAME_FOR_SHARDS and any(series.sharded for series in shown)
    sql = f"""
        SELECT list_position($sites, site) - 1 AS row, pool * {bucket} AS step, value, flag FROM (
            SELECT site, step // {bucket} AS pool, {statistics.POOLED[stat]} AS value,
                {statistics.FLAG} AS flag
            FROM {statistics.source(condition, merged=merged)} GROUP BY site, pool
        ) WHERE row IS NOT NULL
    """
    cells = run.store.query(sql, {"tensor": tensor, "sites": names}, run=run.name)
    steps, columns = np.unique(cells["step"].to_numpy(), return_inverse=True)
    places = cells["row"].to_numpy(), columns
    values = np.full((len(names), len(steps)), np.nan)
    flags = np.zeros(values.shape, int)
    values[places], flags[places] = cells["value"].to_numpy(), cells["flag"].to_numpy()
    return answer | {
        "sites": names,
        "steps": steps.tolist(),
        "bucket": bucket,
        "values": np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist(),
        "flags": flags.tolist(),
    }


def bucket_for(shown: Sequence[Series], query: Query) -> int:
    first = min((series.first for series in shown), default=0)
    return query.bucket(first, max((series.last for series in shown), default=0), MOST_COLUMNS)


def _in_order(run: CachedRun, tensor: str) -> dict[str, Series]:
    """Each site's series, in execution order. If some sites were probed only from a later step, the
    order comes from that step."""
    known = {series.site: series for series in run.outline if series.tensor == tensor}
    if len(firsts := {series.first for series in known.values()}) < 2:
        return known
    sql = """
        SELECT site FROM stats WHERE tensor = ? AND step = ?
        GROUP BY site ORDER BY min(rank), min(seq)
    """
    ran = [row["site"] for row in run.rows(sql, [tensor, max(firsts)]) if row["site"] in known]
    present, following = set(ran), iter(ran)
    names = [next(following) if name in present else name for name in known]
    return {name: known[name] for name in names}


def _choose_sites(matched: list[Series], most: int, always: str | None) -> list[Series]:
    """Picks at most `most` sites: `always`, the first to go non-finite, then an even sample."""
    bad = [s for s in matched if s.first_nonfinite is not None or s.site == always]
    kept = set(sorted(bad, key=lambda s: (s.site != always, s.first_nonfinite or 0))[:most])
    rest = [series for series in matched if series not in kept]
    room = min(most - len(kept), len(rest))
    kept.update(rest[n * len(rest) // room] for n in range(room))
    return [series for series in matched if series in kept]

"""Statistics as curves: one value for each tensor and step, for sparklines and for TensorBoard."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from debug_agent.agent.store.reader import Store

KEY = ("rank", "site", "tensor", "path", "phase")
"""The columns that tell one curve from another."""

COMBINED_BY = {
    **dict.fromkeys(["max", "absmax", "std", "l2"], "max"),
    **dict.fromkeys(["nan", "inf", "zeros"], "sum"),
    "min": "min",
    "mean": "avg",
}
"""How the calls of one step become one value. The extremes survive."""

_KEY = ", ".join(KEY)
_COMBINED = ", ".join(f"{how}({stat})::DOUBLE AS {stat}" for stat, how in COMBINED_BY.items())


def by_step(condition: str) -> str:
    """SQL with `$sites` left open. Of a step that was run again, only the last attempt counts."""
    return f"""
        SELECT {_KEY}, step, min(time) AS time, min(seq) AS seq, {_COMBINED}
        FROM (SELECT *, greatest(abs(min), abs(max)) AS absmax FROM merged_stats)
        WHERE site IN (SELECT unnest($sites::VARCHAR[])) AND {condition}
        GROUP BY {_KEY}, step, attempt
        QUALIFY attempt = max(attempt) OVER (PARTITION BY rank, step)
    """


def trends(
    store: "Store", run: str, sites: Sequence[str], condition: str, stat: str, width: int
) -> list[dict[str, Any]]:
    """A row for each curve, in execution order, with its steps folded into `width` places at most.

    All rows share the places. `values` holds None where a curve has no step, and NaN where one of
    its tensors is not finite, unless that is what `stat` counts.
    """
    fold = "max" if COMBINED_BY[stat] == "sum" else COMBINED_BY[stat]
    spoiled = "false" if stat in ("nan", "inf") else "bool_or(nan + inf > 0)"
    sql = f"""
        WITH points AS MATERIALIZED ({by_step(condition)}), places AS (
            SELECT step, ntile({width}) OVER (ORDER BY step) - 1 AS place
            FROM (SELECT DISTINCT step FROM points)
        ), folded AS (
            SELECT {_KEY}, place, min((step, seq)) AS began, max(step) AS last_step,
                min({stat}) AS lowest, max({stat}) AS highest, arg_max_null({stat}, step) AS last,
                CASE WHEN {spoiled} THEN 'nan'::DOUBLE ELSE {fold}({stat}) END AS value
            FROM points JOIN places USING (step) GROUP BY ALL
        )
        SELECT {_KEY}, min(began)[1] AS first_step, max(last_step) AS last_step,
            min(lowest) AS lowest, max(highest) AS highest, arg_max_null(last, place) AS last,
            list({{'place': place, 'value': value}}) AS values
        FROM folded GROUP BY {_KEY} ORDER BY rank, min(began)
    """
    rows: list[dict[str, Any]] = store.query(sql, {"sites": list(sites)}, run=run).to_pylist()
    count = 1 + max((point["place"] for row in rows for point in row["values"]), default=0)
    for row in rows:
        found = {point["place"]: point["value"] for point in row["values"]}
        row["values"] = [found.get(place) for place in range(count)]
    return rows

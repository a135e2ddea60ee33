"""The statistics that can be drawn, and how each is pooled over steps, ranks and calls."""

from debug_agent.agent.store.shards import MERGED_STATS

# Each keeps the extreme of a pool: an average would hide the one step that went wrong.
POOLED = {
    "absmax": "greatest(max(max), -min(min))",
    "mean": "CASE WHEN max(mean) >= -min(mean) THEN max(mean) ELSE min(mean) END",
    "std": "max(std)",
    "l2": "max(l2)",
    "min": "min(min)",
    "max": "max(max)",
    "zeros": "max(zeros / nullif(numel, 0))",
    "nonfinite": "max((nan + inf) / nullif(numel, 0))",
}
SAME_FOR_SHARDS = ("absmax", "min", "max")
"""Statistics that can be pooled straight from shards, without the cost of merging them first."""

FLAG = "CASE WHEN max(nan) > 0 THEN 2 WHEN max(inf) > 0 THEN 1 ELSE 0 END"
"""0 if all values are finite, 1 for an infinity, 2 for a NaN."""


def source(condition: str, *, merged: bool) -> str:
    """A subquery over `stats`. A filtered CTE shadows the table, so only shown rows are merged."""
    narrowed = f"FROM main.stats WHERE {condition}"
    return f"(WITH stats AS ({narrowed}) FROM ({MERGED_STATS}))" if merged else f"({narrowed})"

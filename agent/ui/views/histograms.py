"""One site's histograms over time, for the Site view."""

import math
from collections import defaultdict

import numpy as np

from debug_agent.agent.store.shards import MERGED_HISTOGRAMS
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import CachedRun, Json
from debug_agent.protos.histogram import (
    FORMATS,
    MAX_EXPONENT,
    MIN_EXPONENT,
    VALUES,
    Histogram,
    Share,
    counts_by_value,
)

MOST_PATHS = 4
MOST_COLUMNS = 200
MOST_POWERS = 24
"""The most rows that a float histogram has for each sign."""
MOST_VALUES = 64


def histograms(run: CachedRun, query: Query, site: str, tensor: str) -> Json:
    """Each of `paths` has `shares`, with a row for each of `labels` and a column for each of
    `steps`. A column adds up the counts of `bucket` steps, and of all calls, ranks and attempts."""
    chosen = f"""
        site = $site AND tensor = $tensor AND ($path IS NULL OR path = $path)
        AND phase != 'recompute' AND {query.condition()}
    """
    parameters = {"site": site, "tensor": tensor, "path": query.get("path")}
    sql = f"""
        SELECT path, arg_max(dtype, step) AS dtype, min(step) AS first, max(step) AS last
        FROM histograms WHERE {chosen} GROUP BY path ORDER BY path
    """
    found = run.rows(sql, parameters)
    first = min((row["first"] for row in found), default=0)
    bucket = query.bucket(first, max((row["last"] for row in found), default=0), MOST_COLUMNS)
    # The filtered rows shadow the table, so that only those are merged.
    merged = f"""(
        WITH histograms AS (FROM main.histograms WHERE {chosen}) FROM ({MERGED_HISTOGRAMS})
    )"""
    paths = []
    for about in found[:MOST_PATHS]:
        own, by_value = parameters | {"path": about["path"]}, counts_by_value(about["dtype"])
        # Counts by value and by power of two cannot be added, should a tensor change its type.
        alike = f"(FROM {merged} WHERE contains(dtype, 'float') != {by_value})"
        sql = f"""
            SELECT step // {bucket} * {bucket} AS start, bin, sum(n)::DOUBLE AS n
            FROM (SELECT step, unnest(bins) AS bin, unnest(counts) AS n FROM {alike})
            GROUP BY start, bin
        """
        if cells := run.rows(sql, own):
            last = [] if by_value else run.rows(f"FROM {alike} WHERE step = {about['last']}", own)
            paths.append(about | _grid(cells, by_value) | {"casts": _casts(last)})
    return {"paths": paths, "total": len(found), "bucket": bucket}


def _grid(cells: list[Json], by_value: bool) -> Json:
    bins = {cell["bin"] for cell in cells}
    labels = _value_rows(bins) if by_value else _power_rows(bins)
    rows = {label: row for row, label in enumerate(dict.fromkeys(labels.values()))}
    steps = {step: column for column, step in enumerate(sorted({c["start"] for c in cells}))}
    counts = np.zeros((len(rows), len(steps)))
    for cell in cells:
        counts[rows[labels[cell["bin"]]], steps[cell["start"]]] += cell["n"]
    shares = [[share or None for share in row] for row in (counts / counts.sum(axis=0)).tolist()]
    return {"labels": list(rows), "steps": list(steps), "shares": shares}


def _value_rows(bins: set[float]) -> dict[float, str]:
    """The label of each bin's row, from the top down. Values that never occur get rows too."""
    top = int(max((value for value in bins if value < VALUES), default=-1))
    width = max(top, 0) // MOST_VALUES + 1
    labels: dict[float, str] = {VALUES: f"{VALUES} and up"} if VALUES in bins else {}
    for value in range(top, -1, -1):
        low = value // width * width
        labels[value] = str(low) if width == 1 else f"{low} to {min(low + width, VALUES) - 1}"
    return labels | ({-1: "negative"} if -1 in bins else {})


def _power_rows(bins: set[float]) -> dict[float, str]:
    """As `_value_rows`, for floats. Both signs have the same rows, mirrored."""
    exponents = [round(math.log2(abs(edge))) for edge in bins if edge]
    low, high = min(exponents, default=0), max(exponents, default=-1)
    width = max(high - low, 0) // MOST_POWERS + 1
    ends: dict[int, tuple[float, float]] = {}
    for exponent in range(high, low - 1, -1):
        top = high - (high - exponent) // width * width
        inner = 2.0 ** (top - width) if top - width >= MIN_EXPONENT else 0
        ends[exponent] = inner, 2.0**top if top < MAX_EXPONENT else math.inf
    labels: dict[float, str] = {}
    if max(bins) > 0:
        labels |= {2.0**e: f"{inner:.3g} to {outer:.3g}" for e, (inner, outer) in ends.items()}
    labels[0] = "0"
    if min(bins) < 0:
        mirrored = reversed(ends.items())
        labels |= {-(2.0**e): f"{-outer:.3g} to {-inner:.3g}" for e, (inner, outer) in mirrored}
    return labels


def _casts(rows: list[Json]) -> list[Json]:
    """What each narrow format would lose, of the tensor that would lose the most."""
    found = [Histogram.from_row(row) for row in rows]
    casts = []
    for target in FORMATS:
        shares: defaultdict[str, list[Share]] = defaultdict(list)
        for histogram in found:
            if not math.isnan((underflow := histogram.underflow(target)).high):
                shares["underflow"].append(underflow)
                shares["overflow"].append(histogram.overflow(target))
                shares["scaled"].append(histogram.underflow(target, scaled=True))
        if shares:
            worst = {
                name: [max(share.low for share in own), max(share.high for share in own)]
                for name, own in shares.items()
            }
            casts.append({"format": target, **worst})
    return casts

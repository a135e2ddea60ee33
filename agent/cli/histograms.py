"""`show --histogram`: one histogram for each tensor, over the chosen steps and ranks."""

import math
import sys
from typing import TYPE_CHECKING, Any

from debug_agent.agent.analysis.filters import matching
from debug_agent.agent.cli.output import complain, print_csv, print_json, print_table, say
from debug_agent.agent.config.nearest import nothing_matches
from debug_agent.agent.store.shards import summed_bins
from debug_agent.protos.histogram import (
    FORMATS,
    MAX_EXPONENT,
    MIN_EXPONENT,
    VALUES,
    Histogram,
    Share,
)

if TYPE_CHECKING:
    from debug_agent.agent.store.reader import Store

KEY = ("site", "tensor", "path", "phase", "dtype")
BAR_WIDTH = 40

Row = dict[str, Any]


def show_histograms(
    store: "Store", run: str, pattern: str | None, condition: str, as_json: bool, as_csv: bool
) -> None:
    known = store.query("SELECT DISTINCT site FROM histograms", run=run)["site"].to_pylist()
    sites = matching(known, pattern)
    rows = [row | _figures(row) for row in _merged(store, run, sites, condition)]
    if not known:
        complain(f'run {run} has no histograms; add "histogram" to a probe\'s actions')
    elif pattern is not None and not sites:
        complain(nothing_matches(pattern, known))
    elif not rows:
        complain(f"run {run} has no histograms for those steps and ranks")
    if as_json:
        print_json(rows)
    elif as_csv:
        lines = (
            [*(row[column] for column in KEY), *pair]
            for row in rows
            for pair in zip(row["bins"], row["counts"], strict=True)
        )
        print_csv([*KEY, "bin", "count"], lines)
    else:
        for row in rows:
            _print(row)


def _merged(store: "Store", run: str, sites: list[str], condition: str) -> list[Row]:
    key = ", ".join(KEY)
    sql = f"""
        WITH chosen AS (
            FROM merged_histograms WHERE site IN (SELECT unnest(?::VARCHAR[])) AND {condition}
        ), lists AS ({summed_bins("chosen", key)})
        SELECT {key}, min(step) AS first_step, max(step) AS last_step, count(*) AS merged,
            bool_and(complete) AS complete, sum(nan)::BIGINT AS nan, sum(inf)::BIGINT AS inf,
            min(min) AS min, max(max) AS max,
            coalesce(any_value(lists.bins), []) AS bins,
            coalesce(any_value(lists.counts), []) AS counts
        FROM chosen LEFT JOIN lists USING ({key}) GROUP BY {key} ORDER BY min(seq), {key}
    """
    return list(store.query(sql, [sites], run=run).to_pylist())


def _figures(row: Row) -> Row:
    histogram = Histogram.from_row(row)
    if histogram.by_value:
        return {"imbalance": histogram.imbalance()}
    return {
        "underflow": {name: histogram.underflow(name)._asdict() for name in FORMATS},
        "scaled_underflow": {n: histogram.underflow(n, scaled=True)._asdict() for n in FORMATS},
        "overflow": {name: histogram.overflow(name)._asdict() for name in FORMATS},
    }


def _print(row: Row) -> None:
    path = f"[{row['path']}]" if row["path"] else ""
    say(
        f"{row['site']} {row['tensor']}{path} ({row['phase']}, {row['dtype']}): "
        f"{row['merged']} merged, steps {row['first_step']} to {row['last_step']}"
        + ("" if row["complete"] else "; some shards are missing")
    )
    by_value = "imbalance" in row
    counts = dict(zip(row["bins"], row["counts"], strict=True))
    if by_value:  # an idle expert is worth a line
        last = max((value for value in counts if value < VALUES), default=-1)
        counts = dict.fromkeys(range(int(last) + 1), 0) | counts
    lines = [(_label(edge, by_value), count) for edge, count in sorted(counts.items())]
    lines += [(name, row[name]) for name in ("nan", "inf") if row[name]]
    most = max((count for _, count in lines), default=1)
    mark = "█" if getattr(sys.stdout, "encoding", "").lower().startswith("utf") else "#"
    bars = ([label, count, mark * math.ceil(BAR_WIDTH * count / most)] for label, count in lines)
    print_table(["values", "count", ""], bars)
    if by_value and not math.isnan(row["imbalance"]):
        say(f"imbalance {row['imbalance']:.3g}: the largest count over the mean of 0 to {last:.0f}")
    elif not by_value and any(row["bins"]):
        kinds = ("underflow", "scaled_underflow", "overflow")
        shares = ([n, *(_percent(Share(**row[kind][n])) for kind in kinds)] for n in FORMATS)
        print_table(["cast to", *kinds], shares)
    say()


def _label(edge: float, by_value: bool) -> str:
    if by_value or not edge:
        return "< 0" if edge < 0 else f">= {VALUES}" if edge == VALUES else f"{edge:.0f}"
    exponent, sign = round(math.log2(abs(edge))), "-" * (edge < 0)
    inner = "0" if exponent == MIN_EXPONENT else f"{sign}2^{exponent - 1}"
    outer = f"{sign}inf" if exponent == MAX_EXPONENT else f"{sign}2^{exponent}"
    return f"[{outer}, {inner})" if sign else f"({inner}, {outer}]"


def _percent(share: Share) -> str:
    low, high = (f"{100 * end:.3g}%" for end in (share.low, share.high))
    return low if low == high else f"{low} to {high}"

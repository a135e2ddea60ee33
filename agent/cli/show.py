import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from debug_agent.agent.analysis import series
from debug_agent.agent.analysis.filters import matching, within
from debug_agent.agent.cli import options
from debug_agent.agent.cli.agents import find_store, refresh
from debug_agent.agent.cli.output import complain, print_csv, print_json, print_table
from debug_agent.agent.cli.progress import progress
from debug_agent.agent.cli.selection import measured_sites, statistic, why_no_statistics
from debug_agent.agent.cli.sparklines import sparkline
from debug_agent.agent.config.units import LARGEST
from debug_agent.protos.enums import STATISTICS

if TYPE_CHECKING:
    from debug_agent.agent.store.reader import Store

COLUMNS = (
    *("step", "rank", "site", "tensor", "path", "phase", "call", "dtype", "shape"),
    *("min", "max", "mean", "std", "nan", "inf", "zeros", "checksum"),
)
CSV_COLUMNS = ("run", "attempt", *COLUMNS[:-1], "numel", "l2", "checksum")
TREND_COLUMNS = (*series.KEY, "first_step", "last_step", "lowest", "highest", "last")
RECENT_STEPS = 10
TREND_WIDTH = 40
FOLLOW_SECONDS = 1.0

Row = dict[str, Any]


def show(
    pattern: options.SitePattern = None,
    store: options.StoreUrl = None,
    run: options.RunName = None,
    steps: options.Steps = None,
    ranks: options.Ranks = None,
    limit: Annotated[
        int, typer.Option(min=0, metavar="N", help="Print the last N rows; 0 for all.")
    ] = 1000,
    trend: Annotated[
        str | None,
        typer.Option(
            metavar="STAT",
            help=f"One line for each tensor, with a sparkline of: {', '.join(STATISTICS)}.",
            autocompletion=lambda: STATISTICS,
        ),
    ] = None,
    histogram: Annotated[
        bool,
        typer.Option(
            "--histogram",
            help="Each tensor's histogram, merged over the chosen steps and ranks, with its "
            "imbalance or its shares of underflow and overflow.",
        ),
    ] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new rows.")] = False,
    as_json: options.AsJson = False,
    as_csv: options.AsCsv = False,
) -> None:
    """Print statistics as a table, with shards merged.

    Each row ends in a sparkline of that tensor's largest magnitude over its last ten printed rows.
    Every sparkline has its own linear scale; ! marks NaN or infinity, and a gap a step with no row.
    A --trend has at most 40 marks. Each keeps the extreme of its steps (for mean, their average),
    so a single spike stays visible. With --follow, --json prints one object a line.
    """
    options.at_most_one(json=as_json, csv=as_csv)
    options.at_most_one(trend=trend is not None, histogram=histogram, follow=follow)
    stat = None if trend is None else statistic(trend)
    condition = within(step=steps, rank=ranks)
    limit = min(limit, LARGEST)
    opened = find_store(store, run)
    run = opened.find_run(run)
    if histogram:
        from debug_agent.agent.cli.histograms import show_histograms

        show_histograms(opened, run, pattern, condition, as_json, as_csv)
        return
    if follow:
        _follow(opened, run, pattern, condition, limit, as_json, as_csv)
    with progress("reading statistics"):
        sites = matching(known := measured_sites(opened, run), pattern)
        if stat is None:
            rows = _rows(opened, run, sites, condition, limit and limit + 1)
        else:
            rows = series.trends(opened, run, sites, condition, stat, TREND_WIDTH)
    if limit and len(rows) > limit:
        complain(f"these are the last {limit} rows; --limit 0 shows all")
        rows = rows[-limit:]
    elif not rows:
        complain(why_no_statistics(run, pattern, known))
    if as_json:
        print_json(rows)
    elif as_csv:
        _print_csv(CSV_COLUMNS if stat is None else TREND_COLUMNS, rows)
    elif stat is None:
        _print(COLUMNS, rows, "absmax", _RecentAbsmax().curves(rows))
    else:
        _print(TREND_COLUMNS, rows, stat, [row["values"] for row in rows])


def _rows(store: "Store", run: str, sites: list[str], condition: str, limit: int) -> list[Row]:
    """The last rows, in order."""
    sql = f"""
        SELECT * FROM merged_stats WHERE site IN (SELECT unnest(?::VARCHAR[])) AND {condition}
        ORDER BY attempt DESC, step DESC, rank DESC, seq DESC {f"LIMIT {limit}" if limit else ""}
    """
    return list(reversed(store.query(sql, [sites], run=run).to_pylist()))


class _RecentAbsmax:
    """Keeps each tensor's absmax from its last printed rows, for the sparklines."""

    def __init__(self) -> None:
        self._past: defaultdict[tuple[object, ...], deque[float | None]] = defaultdict(
            lambda: deque(maxlen=RECENT_STEPS)
        )

    def curves(self, rows: Sequence[Row]) -> list[list[float | None]]:
        return [self._add(row) for row in rows]

    def _add(self, row: Row) -> list[float | None]:
        past = self._past[tuple(row[column] for column in (*series.KEY, "call"))]
        if row["nan"] or row["inf"]:
            past.append(math.nan)
        else:
            past.append(None if row["min"] is None else max(abs(row["min"]), abs(row["max"])))
        return list(past)


def _print(
    columns: Sequence[str], rows: list[Row], stat: str, curves: list[list[float | None]]
) -> None:
    optional = ("path", "call", "checksum")
    shown = [c for c in columns if c not in optional or any(row[c] for row in rows)]
    pairs = list(zip(rows, curves, strict=True))
    alarming = {
        number
        for number, row in enumerate(rows)
        if row.get("nan") or row.get("inf") or any(v != v for v in row.get("values", ()))
    }
    lines = ([*(row[column] for column in shown), sparkline(curve)] for row, curve in pairs)
    print_table([*shown, stat], lines, alarming=alarming)


def _print_csv(columns: Sequence[str], rows: list[Row], header: bool = True) -> None:
    print_csv(columns, ([row[column] for column in columns] for row in rows), header=header)


def _follow(
    store: "Store",
    run: str,
    pattern: str | None,
    condition: str,
    limit: int,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Prints new rows until interrupted. It tracks files and not `seq`, since results from a device
    can arrive after host results that have a higher `seq`."""
    seen: set[str] = set()
    recent = _RecentAbsmax()
    if as_csv:
        _print_csv(CSV_COLUMNS, [])
    while True:
        news = store.newer_than(seen, run)
        rows = _rows(news, run, matching(measured_sites(news, run), pattern), condition, limit)
        limit = 0
        if as_json:
            for row in rows:
                print_json(row)
        elif as_csv:
            _print_csv(CSV_COLUMNS, rows, header=False)
        elif rows:
            _print(COLUMNS, rows, "absmax", recent.curves(rows))
        time.sleep(FOLLOW_SECONDS)
        refresh(store.url)

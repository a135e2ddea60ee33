import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from debug_agent.agent.cli.agents import find_store, refresh
from debug_agent.agent.cli.options import AsJson, RunName, SitePattern, StoreUrl
from debug_agent.agent.cli.output import complain, print_json, print_rows
from debug_agent.agent.cli.selection import matching, nothing_matches, within

if TYPE_CHECKING:
    from debug_agent.agent.store.reader import Store

COLUMNS = (
    *("step", "rank", "site", "tensor", "path", "phase", "call", "dtype", "shape"),
    *("min", "max", "mean", "std", "nan", "inf", "zeros", "checksum"),
)
FOLLOW_SECONDS = 1.0


def show(
    pattern: SitePattern = None,
    store: StoreUrl = None,
    run: RunName = None,
    steps: Annotated[str | None, typer.Option(metavar="RANGES", help='Such as "100-200".')] = None,
    ranks: Annotated[str | None, typer.Option(metavar="RANGES", help='Such as "0,2-3".')] = None,
    limit: Annotated[int, typer.Option(min=0, help="The last so many rows; 0 for all.")] = 1000,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new rows.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print statistics as a table. With --follow, --json prints one object a line."""
    condition = f"{within('step', steps)} AND {within('rank', ranks)}"
    opened = find_store(store, run)
    run = opened.find_run(run)
    if follow:
        _follow(opened, run, pattern, condition, limit, as_json)
    rows, known = _rows(opened, run, pattern, condition, limit and limit + 1)
    if limit and len(rows) > limit:
        complain(f"these are the last {limit} rows; --limit 0 shows all")
        del rows[0]
    elif not known:
        complain(f"run {run} has no statistics; `debug-agent status` says what each probe does")
    elif pattern is not None and not matching(known, pattern):
        complain(nothing_matches(pattern, known))
    _print(rows, as_json)


def _rows(
    store: "Store", run: str, pattern: str | None, condition: str, limit: int
) -> tuple[list[dict[str, Any]], list[str]]:
    """The last rows in order, and the sites that have any."""
    known = store.query("SELECT DISTINCT site FROM stats", run=run)["site"].to_pylist()
    sql = f"""
        SELECT * FROM merged_stats WHERE site IN (SELECT unnest(?::VARCHAR[])) AND {condition}
        ORDER BY attempt DESC, step DESC, rank DESC, seq DESC {f"LIMIT {limit}" if limit else ""}
    """
    return store.query(sql, [matching(known, pattern)], run=run).to_pylist()[::-1], known


def _print(rows: list[dict[str, Any]], as_json: bool) -> None:
    unused = {c for c in ("path", "call", "checksum") if not any(row[c] for row in rows)}
    print_rows([column for column in COLUMNS if column not in unused], rows, as_json)


def _follow(
    store: "Store", run: str, pattern: str | None, condition: str, limit: int, as_json: bool
) -> None:
    """Goes by files, not by `seq`: results from a device arrive after later ones from the host."""
    seen: set[str] = set()
    while True:
        news = store.newer_than(seen, run)
        rows, _ = _rows(news, run, pattern, condition, limit)
        limit = 0
        if as_json:
            for row in rows:
                print_json(row)
        elif rows:
            _print(rows, as_json)
        time.sleep(FOLLOW_SECONDS)
        refresh(store.url)

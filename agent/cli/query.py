from typing import Annotated

import typer

from debug_agent.agent.cli.agents import find_store
from debug_agent.agent.cli.options import AsJson, StoreUrl
from debug_agent.agent.cli.output import print_rows


def query(
    sql: Annotated[str, typer.Argument(metavar="SQL", show_default=False)],
    store: StoreUrl = None,
    run: Annotated[
        str | None, typer.Option("--run", metavar="NAME", help="Only this run. Default: all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run DuckDB SQL over the tables stats, dumps, spans, events, sites, notes and graphs."""
    opened = find_store(store, run)
    table = opened.query(sql, run=None if run is None else opened.find_run(run))
    names: list[str] = []
    for name in table.column_names:  # a join may give a name twice, and a row object cannot
        names.append(name if name not in names else f"{name}_{len(names)}")
    print_rows(names, table.rename_columns(names).to_pylist(), as_json)

from typing import Annotated

import typer

from debug_agent.agent.cli.agents import find_store
from debug_agent.agent.cli.options import AsJson, RunName, StoreUrl
from debug_agent.agent.cli.output import complain, print_json, print_rows, say

SQL = """
    SELECT name, graph, framework, min(step) AS step, list_sort(list(DISTINCT rank)) AS ranks,
        listing
    FROM graphs GROUP BY name, graph, framework, listing ORDER BY min((attempt, step, rank, seq))
"""
SUMMARY = ("name", "graph", "framework", "step", "ranks")


def graph(
    which: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]", help="Only this [graph.NAME] section, or the start of a graph's hash."
        ),
    ] = None,
    store: StoreUrl = None,
    run: RunName = None,
    brief: Annotated[bool, typer.Option("--list", help="One line for each listing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the listings of compiled or exported graphs that [graph.NAME] sections asked for."""
    opened = find_store(store, run)
    run = opened.find_run(run)
    rows = stored = opened.query(SQL, run=run).to_pylist()
    if which is not None:
        rows = [row for row in stored if row["name"] == which] or [
            row for row in stored if row["graph"].startswith(which)
        ]
    if not stored:
        complain(
            f"run {run} has no graph listings; a [graph.NAME] section must be in the config "
            "when a graph is compiled or exported"
        )
    elif not rows:
        names = ", ".join(sorted({row["name"] for row in stored}))
        complain(f"{which!r} is neither a section ({names}) nor a graph's hash; see --list")
    if brief:
        print_rows(SUMMARY, [{key: row[key] for key in SUMMARY} for row in rows], as_json)
    elif as_json:
        print_json(rows)
    else:
        for row in rows:
            ranks = ",".join(map(str, row["ranks"]))
            say(f"[graph.{row['name']}] {row['graph']} {row['framework']}")
            say(f"step {row['step']}, rank {ranks}\n{row['listing']}")

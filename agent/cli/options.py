"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from debug_agent.agent.cli import completion
from debug_agent.agent.errors import AgentError

ConfigFile = Annotated[
    Path, typer.Option("--config", "-c", metavar="FILE", help="The TOML file to follow.")
]
StoreUrl = Annotated[
    str | None,
    typer.Option("--store", metavar="URL", help="The store. Default: the running agent's."),
]
RunName = Annotated[
    str | None,
    typer.Option(
        "--run",
        metavar="NAME",
        help="The run. Default: the latest.",
        autocompletion=completion.runs,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV that is safe in a spreadsheet.")]
SitePattern = Annotated[
    str | None,
    typer.Argument(
        metavar="[PATTERN]",
        help="Only the sites that match this glob.",
        autocompletion=completion.sites,
    ),
]
Steps = Annotated[str | None, typer.Option("--steps", metavar="RANGES", help='Such as "100-200".')]
Ranks = Annotated[str | None, typer.Option("--ranks", metavar="RANGES", help='Such as "0,2-3".')]


def at_most_one(**given: object) -> None:
    """Takes flags by their names, as in `at_most_one(json=as_json, csv=as_csv)`."""
    if len(chosen := [f"--{name}" for name, value in given.items() if value]) > 1:
        raise AgentError(f"{' and '.join(chosen)} cannot be combined; choose one")

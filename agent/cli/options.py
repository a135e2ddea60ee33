"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from debug_agent.agent.cli import completion
from debug_agent.agent.errors import AgentError

ConfigFile = Annotated[
    Path, typer.Option("--config", "-c", metavar="FILE", help="The TOML file to follow.")
]
StoreUrl = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="URL",
        help="A directory or an fsspec URL. Default: the agent's store, or that of ./probes.toml.",
    ),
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
RunOrAll = Annotated[
    str | None,
    typer.Option(
        "--run", metavar="NAME", help="Only this run. Default: all.", autocompletion=completion.runs
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV that is safe in a spreadsheet.")]
SitePattern = Annotated[
    str | None,
    typer.Argument(
        metavar="[PATTERN]",
        help="Only the sites that match this glob, and the ops directly inside them. For ops "
        "alone, add a colon: 'block:*', 'block:mm', or ':*' for every op.",
        autocompletion=completion.sites,
    ),
]
Steps = Annotated[
    str | None,
    typer.Option("--steps", metavar="RANGES", help="Only these steps, inclusive: 100-200 or 100-."),
]
Ranks = Annotated[
    str | None, typer.Option("--ranks", metavar="RANGES", help="Only these ranks, such as 0,2-3.")
]
Rtol = Annotated[
    float | None,
    typer.Option("--rtol", help="The relative tolerance for floating dtypes. Default: by dtype."),
]
Atol = Annotated[
    float | None,
    typer.Option(
        "--atol",
        help="The absolute tolerance for floating dtypes. Default: by dtype. "
        "--rtol 0 --atol 0 asks for equality.",
    ),
]


def repeatable(
    name: str, metavar: str, text: str, complete: Callable[..., Any] | None = None
) -> Any:
    return typer.Option(
        name, metavar=metavar, help=f"{text} Can be repeated.", autocompletion=complete
    )


def at_most_one(**given: object) -> None:
    """Takes flags by their names, as in `at_most_one(json=as_json, csv=as_csv)`."""
    if len(chosen := [f"--{name}" for name, value in given.items() if value]) > 1:
        raise AgentError(f"{' and '.join(chosen)} cannot be combined; choose one")

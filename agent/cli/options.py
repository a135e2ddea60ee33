"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path, typer.Option("--config", "-c", metavar="FILE", help="The TOML file to follow.")
]
StoreUrl = Annotated[
    str | None,
    typer.Option("--store", metavar="URL", help="The store. Default: the running agent's."),
]
RunName = Annotated[
    str | None, typer.Option("--run", metavar="NAME", help="The run. Default: the latest.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SitePattern = Annotated[
    str | None, typer.Argument(metavar="[PATTERN]", help="Only the sites that match this glob.")
]

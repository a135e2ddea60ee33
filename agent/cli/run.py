from typing import Annotated

import typer

from debug_agent.agent.cli.options import ConfigFile
from debug_agent.protos.tables import MAX_NAME_CHARS


def run(
    config: ConfigFile,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    name: Annotated[
        str | None,
        typer.Option("--run", metavar="NAME", help="The run's name. Default: a new one."),
    ] = None,
) -> None:
    """Run a command beside a private agent, with every Python process attached."""
    from debug_agent.agent.config.loader import load
    from debug_agent.agent.daemon.launch import launch

    if name is not None and not 0 < len(name) <= MAX_NAME_CHARS:
        raise typer.BadParameter(f"give 1 to {MAX_NAME_CHARS} characters", param_hint="--run")
    raise typer.Exit(launch(load(config), command, name))

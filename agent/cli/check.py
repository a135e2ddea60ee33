from pathlib import Path
from typing import Annotated

import typer

from debug_agent.agent.cli.options import AsJson
from debug_agent.agent.cli.output import print_json, say


def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)],
    as_json: AsJson = False,
) -> None:
    """Validate a config, and print it as the agent understands it."""
    import tomlkit

    from debug_agent.agent.config.loader import load
    from debug_agent.agent.config.plan import Planner

    loaded = load(file)
    Planner().plan(loaded)
    if as_json:
        print_json(loaded.understood(), indent=2)
    else:
        say(tomlkit.dumps(loaded.understood()).strip())

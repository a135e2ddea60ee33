import shlex
from pathlib import Path
from typing import Annotated

import typer

from debug_agent.agent import presets
from debug_agent.agent.cli.output import print_table, say
from debug_agent.agent.errors import AgentError


def init(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PRESET]...",
            help=f"Any of {', '.join(presets.NAMES)}. Default: nan.",
            autocompletion=lambda: presets.NAMES,
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write; - prints it.")
    ] = Path("probes.toml"),
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="Say what each preset is for.")] = False,
) -> None:
    """Write a commented config from one or more presets. --list says what each is for."""
    if listing:
        print_table(("preset", "purpose"), ((n, presets.purpose(n)) for n in presets.NAMES))
        return
    chosen = [name.strip().lower() for given in names or ["nan"] for name in given.split(",")]
    for name in chosen:
        if name not in presets.NAMES:
            raise AgentError(
                f"there is no preset {name!r}; use any of {', '.join(presets.NAMES)}, "
                "and name the file with -o"
            )
    text = presets.config(chosen)
    if str(output) == "-":
        say(text.rstrip())
        return
    try:
        with output.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise AgentError(f"{output} exists; choose another with -o, or use --force") from None
    except OSError as error:
        raise AgentError(
            f"cannot write {output}: {error.strerror}; choose another with -o"
        ) from None
    say(f"wrote {output}; next:")
    say(f"  debug-agent run --config {shlex.quote(str(output))} -- python train.py")

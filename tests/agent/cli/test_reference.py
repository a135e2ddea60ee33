"""docs/commands.md keeps up with the commands."""

import re

import typer

from debug_agent.agent.cli import app
from tests.harness import ROOT


def commands(group, above=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*above, name))
        else:
            yield " ".join((*above, name)), command


def flags(command):
    names = (name for option in command.params for name in (*option.opts, *option.secondary_opts))
    return {name for name in names if name.startswith("-")}


def test_the_reference_names_every_command_and_flag():
    text = (ROOT / "docs/commands.md").read_text()
    sections = dict(re.findall(r"^### `(.*?)`$(.*?)(?=^##|\Z)", text, re.DOTALL | re.MULTILINE))
    group = typer.main.get_command(app)
    registered = dict(commands(group))
    assert sections.keys() == registered.keys()
    for name, command in [*registered.items(), ("", group)]:
        written = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", sections.get(name, text)))
        assert not flags(command) - written, f"docs/commands.md lacks flags of {name}"

"""docs/commands.md names every command, and `--help` explains every flag."""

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


def test_the_page_names_every_command():
    text = (ROOT / "docs/commands.md").read_text()
    named = set(re.findall(r"`([a-z ]+)`", text))
    assert [name for name, _ in commands(typer.main.get_command(app)) if name not in named] == []


def test_every_flag_has_help():
    group = typer.main.get_command(app)
    unexplained = [
        (name, option.opts)
        for name, command in [("", group), *commands(group)]
        for option in command.params
        if option.opts[0].startswith("-") and not option.help
    ]
    assert unexplained == []

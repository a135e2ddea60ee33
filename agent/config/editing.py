"""Adds and removes a probe in a config's text, leaving every other line as it is."""

import re
import tomllib
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable, Table

from debug_agent.agent.errors import ConfigError

Keys = Mapping[str, str | int | Sequence[str]]


def with_probe(text: str, name: str, keys: Keys | None) -> str:
    """Returns `text` with the probe set to `keys`, or removed if `keys` is None. `text` must be
    valid TOML; its kind of line ending is kept."""
    end = found[0] if (found := re.search(r"\r\n|\r|\n", text)) else "\n"
    wanted = tomllib.loads(text := unix(text))
    probes = wanted.setdefault("probe", {})
    probes.pop(name, None)
    if keys is not None:
        probes[name] = dict(keys)
    with suppress(tomllib.TOMLDecodeError, TOMLKitError):
        edited = _edit(text, name, keys)
        if {"probe": {}} | (meaning := tomllib.loads(edited)) == wanted:
            return (edited if meaning else _with_section(edited, "[store]\n")).replace("\n", end)
    raise ConfigError(f"cannot edit probe {name!r} as it is written; use [probe.NAME] sections")


def unix(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _edit(text: str, name: str, keys: Keys | None) -> str:
    document = tomlkit.parse(text)
    probes: Any = document.get("probe", {})
    section = "" if keys is None else tomlkit.dumps({"probe": {name: keys}})
    if isinstance(old := probes.get(name), Table) and not old.is_super_table():
        # Comments at the table's end may describe the next one, so only its keys and header go.
        for key in list(old):
            del old[key]
        old.comment(mark := uuid.uuid4().hex)
        before, after = re.split(rf"(?m)^.*{mark}\n?", document.as_string())
        if not section and before.endswith("\n\n") and after[:1] in ("", "\n"):
            before = before[:-1]  # the blank line that set the section apart
        return before + section + after
    probes.pop(name, None)
    if keys is not None and isinstance(probes, InlineTable):  # no later section may extend it
        probes[name], section = keys, ""
    return _with_section(document.as_string(), section) if section else document.as_string()


def _with_section(text: str, section: str) -> str:
    return text.removesuffix("\n") + "\n\n" + section if text.strip() else section

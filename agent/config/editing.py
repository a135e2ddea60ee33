"""Adds and removes a probe in a config's text, leaving every other line as it is."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from debug_agent.agent.config.lines import keys_of, statements
from debug_agent.agent.errors import ConfigError

Keys = Mapping[str, str | int | Sequence[str]]

_LINES = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def with_probe(text: str, name: str, keys: Keys | None) -> str:
    """Returns `text` with the probe set to `keys`, or removed if `keys` is None. `text` must be
    valid TOML; its line endings are kept."""
    lines = _LINES.findall(text)
    wanted = _parse_toml(text)
    probes = wanted.setdefault("probe", {})
    probes.pop(name, None)
    if keys is not None:
        probes[name] = dict(keys)
    end = found[0] if (found := re.search(r"\r\n|\r|\n", text)) else "\n"
    for edit in (_by_lines, _inside_a_line):
        with suppress(tomllib.TOMLDecodeError):
            edited = edit(lines, end, name, keys)
            if {"probe": {}} | (meaning := _parse_toml(edited)) == wanted:
                return edited if meaning else f"{edited}{end * bool(edited.strip())}[store]{end}"
    raise ConfigError(f"cannot edit probe {name!r} as it is written; use [probe.NAME] sections")


def unix(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_toml(text: str) -> dict[str, Any]:
    return tomllib.loads(unix(text))


def _by_lines(lines: list[str], end: str, name: str, keys: Keys | None) -> str:
    """Edits whole lines. A comment on its own line stays, as it may describe the next section."""
    own: set[int] = set()
    table: tuple[str, ...] = ()
    header = None
    for line, statement in statements(unix("".join(lines))):
        if not (paths := list(keys_of(tomllib.loads(statement)))):
            continue
        if is_header := statement.lstrip().startswith("["):
            table = paths[-1]
        if (table if is_header else table + paths[-1])[:2] == ("probe", name):
            own.update(range(line - 1, line - 1 + statement.count("\n")))
            header = line - 1 if is_header else header
    kept = ["" if number in own else line for number, line in enumerate(lines)]
    if keys is None:
        following = lines[max(own, default=0) + 1 :][:1]
        if header and not lines[header - 1].strip() and not "".join(following).strip():
            kept[header - 1] = ""  # the blank line that set the section apart
        return "".join(kept)
    section = "".join(f"{line}{end}" for line in (f"[probe.{_key(name)}]", *_pairs(keys)))
    if header is not None:
        kept[header] = section
        return "".join(kept)
    text = "".join(kept)
    return (text if text.endswith(("\r", "\n")) else text + end) + end + section


def _inside_a_line(lines: list[str], end: str, name: str, keys: Keys | None) -> str:
    """Edits an inline table, `probe = { ... }`, which TOML forbids a later section to extend."""
    import tomlkit

    document = tomlkit.parse(unix("".join(lines)))
    probes: Any = document["probe"]
    probes.pop(name, None)
    if keys is not None:
        probes[name] = tomlkit.value(f"{{ {', '.join(_pairs(keys))} }}")
    return document.as_string().replace("\n", end)


def _pairs(keys: Keys) -> list[str]:
    return [f"{key} = {_value(value)}" for key, value in keys.items()]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: object) -> str:
    """Formats a TOML value. JSON's strings, integers, booleans and lists are valid TOML, except
    that DEL must be escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

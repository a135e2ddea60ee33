"""Finds the line on which a key stands, which `tomllib` does not keep."""

import re
import tomllib
from collections.abc import Iterator, Sequence

# Unclosed strings match too, so that no text is scanned twice. tomllib reports them later.
TOKENS = re.compile(
    r'"""(?:\\.|[^\\"]|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:\\.|[^"\\\n])*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*"
    r"|[][{}.,=\n]",
    re.DOTALL,
)
"""TOML's strings, comments and punctuation."""

Key = tuple[str, ...]


class KeyLines:
    """The line number of each key. The text must be valid TOML."""

    def __init__(self, text: str) -> None:
        self._lines: dict[Key, int] = {}
        table: Key = ()
        for line, statement in _statements(text):
            if statement.lstrip()[:1] in ("", "#"):
                continue
            keys = list(_keys_of(tomllib.loads(statement)))
            is_header = statement.lstrip().startswith("[")
            for key in keys:
                self._lines.setdefault(key if is_header else table + key, line)
            if is_header:
                table = keys[-1]

    def find(self, location: Sequence[object]) -> int:
        """The line of the key, or else of the nearest table around it."""
        around = (tuple(map(str, location[:n])) for n in range(len(location), 0, -1))
        return next((self._lines[key] for key in around if key in self._lines), 1)


def _statements(text: str) -> Iterator[tuple[int, str]]:
    text += "\n"
    start = depth = 0
    line = 1
    for token in TOKENS.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "\n" and not depth:
            statement = text[start : token.end()]
            yield line, statement
            start, line = token.end(), line + statement.count("\n")


def _keys_of(value: object, above: Key = ()) -> Iterator[Key]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield (*above, name)
            yield from _keys_of(inner, (*above, name))

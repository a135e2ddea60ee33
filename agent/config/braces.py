"""The braces of a glob: `{a,b}` and `{0..3}`. bracex expands them, within our limits."""

import re
from collections.abc import Sequence

import bracex

from debug_agent.protos.tables import MAX_NAME_CHARS

MAX_EXPANSIONS = 4096
MAX_EXPANDED_CHARS = 128 << 10
MAX_NESTING = 8

_NUMBERS = re.compile(r"([0-9]{1,18})\.\.([0-9]{1,18})")
_TOKENS = re.compile(r"\\.?|, *|.", re.DOTALL)
_CHARACTER = re.compile(r"\\.?|.", re.DOTALL)
_TOO_MANY = f"its braces give more than {MAX_EXPANSIONS} names, or too long ones; use * instead"

Glob = tuple[str, ...]
"""A brace-free glob, as single characters. An escaped character keeps its backslash."""


class TooLarge(ValueError):
    """A pattern is past one of the limits."""


def names(patterns: Sequence[str]) -> list[str]:
    """The patterns without braces. Raises ValueError for a bad one before any is expanded."""
    found: list[str] = []
    characters = 0
    for pattern in [_as_in_bash(pattern) for pattern in patterns]:
        try:  # bracex would drop an empty name, so each gets a first character for a moment
            made = bracex.expand(f"_{pattern}", keep_escapes=True, limit=MAX_EXPANSIONS)
        except bracex.ExpansionLimitException:
            raise TooLarge(_TOO_MANY) from None
        found += (name[1:] for name in made)
        characters += sum(map(len, made)) - len(made)
        if len(found) > MAX_EXPANSIONS or characters > MAX_EXPANDED_CHARS:
            raise TooLarge(_TOO_MANY)
    return found


def expand(patterns: Sequence[str]) -> list[Glob]:
    return [split(name) for name in names(patterns)]


def split(name: str) -> Glob:
    return tuple(_CHARACTER.findall(name))


def _as_in_bash(pattern: str) -> str:
    """Refuses the stray braces that Bash takes as text, and rewrites what Bash reads otherwise:
    here `{a}` is `a`, `{a, b}` has no space in it, and `$` is a plain character."""
    if not 0 < len(pattern) <= MAX_NAME_CHARS:
        kind = TooLarge if pattern else ValueError
        raise kind(f"a pattern must have 1 to {MAX_NAME_CHARS} characters")
    groups: list[list[str]] = [[]]
    for token in _TOKENS.findall(pattern):
        if token == "{":
            groups.append([])
            if len(groups) > MAX_NESTING + 1:
                raise TooLarge(f"braces can nest at most {MAX_NESTING} deep")
        elif token == "}":
            if len(groups) == 1:
                raise ValueError(
                    f"{pattern!r} has a }} with no {{; write \\}} for the character itself"
                )
            inner = _group(groups.pop())
            groups[-1].append(inner)
        else:
            groups[-1].append("\\$" if token == "$" else token)
    if len(groups) > 1:
        raise ValueError(f"{pattern!r} has a {{ that is never closed; add a }}")
    return "".join(groups[0])


def _group(tokens: list[str]) -> str:
    tokens = ["," if token.rstrip(" ") == "," else token for token in tokens]
    numbers = _NUMBERS.fullmatch(text := "".join(tokens))
    if numbers and int(numbers[1]) > int(numbers[2]):
        raise ValueError(f"{{{text}}} runs backwards; write {{{numbers[2]}..{numbers[1]}}}")
    return f"{{{text}}}" if numbers or "," in tokens else text

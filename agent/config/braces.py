"""The braces of a glob: `{a,b}` and `{0..3}`. A pattern's size is known before it is expanded."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from debug_agent.protos.tables import MAX_NAME_CHARS

MAX_EXPANSIONS = 4096
MAX_EXPANDED_CHARS = 128 << 10
MAX_NESTING = 8

_NUMBERS = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}")
_CHARACTER = re.compile(r"\\.?|.", re.DOTALL)
_TEXT = re.compile(r"(?:\\.?|[^\\{}])+", re.DOTALL)
_TEXT_IN_BRACES = re.compile(r"(?:\\.?|[^\\{},])+", re.DOTALL)
_TOO_MANY = f"its braces give more than {MAX_EXPANSIONS} names, or too long ones; use * instead"

Glob = tuple[str, ...]
"""A brace-free glob, as single characters. An escaped character keeps its backslash."""


class TooLarge(ValueError):
    """A pattern is past one of the limits."""


@dataclass(frozen=True)
class Expansion:
    """The globs that a pattern with braces expands to. They are generated only on iteration."""

    count: int
    characters: int
    """The total length of all the globs."""
    shortest: Glob
    expand: Callable[[], Iterable[Glob]]

    def __iter__(self) -> Iterator[Glob]:
        return iter(self.expand())


def parse(patterns: Sequence[str]) -> list[Expansion]:
    """Raises ValueError for a bad pattern. No braces are expanded, so this is fast."""
    parsed, count, characters = [], 0, 0
    for pattern in patterns:
        if not 0 < len(pattern) <= MAX_NAME_CHARS:
            kind = TooLarge if pattern else ValueError
            raise kind(f"a pattern must have 1 to {MAX_NAME_CHARS} characters")
        parsed.append(names := _sequence(pattern, 0, 0)[0])
        count, characters = count + names.count, characters + names.characters
        _check_size(count, characters)
    return parsed


def expand(patterns: Sequence[str]) -> list[Glob]:
    return [glob for names in parse(patterns) for glob in names]


def _check_size(count: int, characters: int) -> None:
    if count > MAX_EXPANSIONS or characters > MAX_EXPANDED_CHARS:
        raise TooLarge(_TOO_MANY)


def _sequence(text: str, at: int, depth: int) -> tuple[Expansion, int]:
    """Reads up to the end of the text or, inside braces, of one alternative."""
    parts: list[Expansion] = []
    count, characters = 1, 0
    while at < len(text) and not (depth and text[at] in ",}"):
        if plain := (_TEXT_IN_BRACES if depth else _TEXT).match(text, at):
            part, at = _literal(plain[0]), plain.end()
        elif text[at] == "{":
            part, at = _braces(text, at, depth + 1)
        else:
            raise ValueError(f"{text!r} has a }} with no {{; write \\}} for the character itself")
        characters = characters * part.count + count * part.characters
        count *= part.count
        _check_size(count, characters)
        parts.append(part)
    if len(parts) <= 1:
        return parts[0] if parts else _literal(""), at
    shortest = _joined(part.shortest for part in parts)
    return Expansion(
        count, characters, shortest, lambda: map(_joined, itertools.product(*parts))
    ), at


def _braces(text: str, at: int, depth: int) -> tuple[Expansion, int]:
    if depth > MAX_NESTING:
        raise TooLarge(f"braces can nest at most {MAX_NESTING} deep")
    if numbers := _NUMBERS.match(text, at):
        first, last = int(numbers[1]), int(numbers[2])
        if first > last:
            raise ValueError(f"{numbers[0]} runs backwards; write {{{last}..{first}}}")
        width = len(numbers[1]) if numbers[1].startswith("0") else 0
        return _numbers(first, last, width), numbers.end()
    options: list[Expansion] = []
    while at < len(text) and text[at] != "}":
        at += 1
        while text[at - 1 : at + 1] in (", ", "  "):  # "{a, b}"
            at += 1
        option, at = _sequence(text, at, depth)
        options.append(option)
    if at >= len(text):
        raise ValueError(f"{text!r} has a {{ that is never closed; add a }}")
    count, characters = sum(o.count for o in options), sum(o.characters for o in options)
    shortest = min((option.shortest for option in options), key=len)
    return Expansion(count, characters, shortest, lambda: itertools.chain(*options)), at + 1


@lru_cache(maxsize=256)
def _literal(text: str) -> Expansion:
    glob = tuple(_CHARACTER.findall(text))
    return Expansion(1, len(glob), glob, lambda: [glob])


def _numbers(first: int, last: int, width: int) -> Expansion:
    def written(number: int) -> Glob:
        return tuple(f"{number:0{width}}")

    count, shortest = last - first + 1, written(first)
    # Each number has one more digit for each further power of ten that it reaches.
    longer = sum(last - 10**power + 1 for power in range(len(shortest), len(str(last))))
    characters = count * len(shortest) + longer
    return Expansion(count, characters, shortest, lambda: map(written, range(first, last + 1)))


def _joined(globs: Iterable[Glob]) -> Glob:
    return tuple(itertools.chain.from_iterable(globs))

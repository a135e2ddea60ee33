"""Compiles globs to regular expressions, which are matched against a name with a dot appended.

Every wildcard but the last of its kind sits in an atomic group, so no pattern can backtrack for
longer than the name's length times its own.
"""

import itertools
import re
from collections.abc import Iterable, Sequence

from debug_agent.protos.tables import MAX_NAME_CHARS

MAX_EXPANSIONS = 4096
MAX_EXPANDED_CHARS = 128 << 10
MAX_NESTING = 8

_NUMBERS = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}")
_TOO_MANY = f"its braces give more than {MAX_EXPANSIONS} names, or too long ones; use * instead"

Glob = tuple[str, ...]
"""Characters, with no braces left. An escaped one keeps its backslash."""


def site_regex(patterns: Sequence[str]) -> str:
    """`*` stays within one dotted segment; `**` is any number of segments, even none."""
    return _either(_dotted(glob) for glob in _expand_all(patterns))


def flat_regex(patterns: Sequence[str]) -> str:
    """For names in which a dot is like any other character: types and runs."""
    return _either(_segment(glob, ".") for glob in _expand_all(patterns))


def op_regex(patterns: Sequence[str]) -> str:
    """The namespace may be left out: `mm` matches `aten.mm`."""
    return rf"(?:[^.]*\.)?(?:{flat_regex(patterns)})" if patterns else ""


def select(names: Iterable[str], pattern: str) -> list[str]:
    """The site names that match. An op site also goes by the part before its colon."""
    matches = re.compile(site_regex([pattern]), re.DOTALL).fullmatch
    return [n for n in names if n == pattern or matches(n + ".") or matches(n.split(":")[0] + ".")]


def _either(regexes: Iterable[str]) -> str:
    return "|".join(dict.fromkeys(regexes))


def _expand_all(patterns: Sequence[str]) -> list[Glob]:
    globs: list[Glob] = []
    for pattern in patterns:
        if not 0 < len(pattern) <= MAX_NAME_CHARS:
            raise ValueError(f"a pattern must have 1 to {MAX_NAME_CHARS} characters")
        globs += _sequence(pattern, 0, 0)[0]
        _check_size(len(globs), sum(map(len, globs)))
    return globs


def _check_size(count: int, characters: int) -> None:
    if count > MAX_EXPANSIONS or characters > MAX_EXPANDED_CHARS:
        raise ValueError(_TOO_MANY)


def _sequence(text: str, at: int, depth: int) -> tuple[list[Glob], int]:
    """Expands up to the end of the text or, inside braces, of one alternative."""
    parts: list[list[Glob]] = []
    count, characters = 1, 0
    while at < len(text) and not (depth and text[at] in ",}"):
        if text[at] == "}":
            raise ValueError(f"{text!r} has a }} with no {{; write \\}} for the character itself")
        if text[at] == "{":
            options, at = _braces(text, at, depth + 1)
        else:
            width = 2 if text[at] == "\\" else 1
            options, at = [(text[at : at + width],)], at + width
        characters = characters * len(options) + count * sum(map(len, options))
        count *= len(options)
        _check_size(count, characters)
        parts.append(options)
    return [tuple(itertools.chain(*choice)) for choice in itertools.product(*parts)], at


def _braces(text: str, at: int, depth: int) -> tuple[list[Glob], int]:
    if depth > MAX_NESTING:
        raise ValueError(f"braces can nest at most {MAX_NESTING} deep")
    if numbers := _NUMBERS.match(text, at):
        first, last = int(numbers[1]), int(numbers[2])
        if first > last:
            raise ValueError(f"{numbers[0]} runs backwards; write {{{last}..{first}}}")
        _check_size(last - first + 1, 0)
        width = len(numbers[1]) if numbers[1].startswith("0") else 0
        return [tuple(f"{n:0{width}}") for n in range(first, last + 1)], numbers.end()
    options: list[Glob] = []
    while at < len(text) and text[at] != "}":
        at += 1
        while text[at - 1 : at + 1] in (", ", "  "):  # "{a, b}"
            at += 1
        more, at = _sequence(text, at, depth)
        options += more
        _check_size(len(options), sum(map(len, options)))
    if at >= len(text):
        raise ValueError(f"{text!r} has a {{ that is never closed; add a }}")
    return options, at + 1


def _split(items: Sequence[str], separator: str) -> list[Glob]:
    pieces: list[list[str]] = [[]]
    for item in items:
        if item == separator:
            pieces.append([])
        else:
            pieces[-1].append(item)
    return [tuple(piece) for piece in pieces]


def _around(gap: str, pieces: Sequence[str]) -> str:
    """Joins fixed pieces by a repeated `gap`. The leftmost place for a middle piece is the best."""
    if len(pieces) == 1:
        return pieces[0]
    middle = "".join(f"(?>{gap}*?{piece})" for piece in pieces[1:-1])
    return f"{pieces[0]}{middle}{gap}*{pieces[-1]}"


def _segment(glob: Glob, any_character: str) -> str:
    pieces = ["".join(re.escape(item[-1]) for item in piece) for piece in _split(glob, "*")]
    return _around(any_character, pieces) + r"\."


def _dotted(glob: Glob) -> str:
    segments = []
    for segment in _split(glob, "."):
        if segment != ("*", "*") and ("*", "*") in itertools.pairwise(segment):
            raise ValueError(f"** must stand alone between dots in {''.join(glob)!r}, as in a.**")
        segments.append("**" if segment == ("*", "*") else _segment(segment, "[^.]"))
    return _around(r"(?:[^.]*+\.)", ["".join(piece) for piece in _split(segments, "**")])

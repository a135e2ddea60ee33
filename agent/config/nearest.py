"""Suggests alternatives to a pattern that matches no site."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from debug_agent.agent.config import braces, globs

MAX_NAMES = 5000
MAX_PATTERN_CHARS = 200
MAX_EXPANSIONS = 256
MAX_OFFERS = 5


def nothing_matches(pattern: str, names: Iterable[str]) -> str:
    known = list(names)
    said = [f"{pattern!r} matched nothing"]
    if offers := nearest(pattern, known):
        said.append(f"nearest: {', '.join(offers)}")
    if ":" in pattern and not any(":" in name for name in known):
        said.append('ops are recorded only by a probe that has the key op, such as op = "*"')
    return "; ".join(said)


def nearest(pattern: str, names: Iterable[str]) -> list[str]:
    """The least changed pattern that does match, if there is one; then names that look alike."""
    known = list(names)
    alike = difflib.get_close_matches(
        pattern[:MAX_PATTERN_CHARS], known[:MAX_NAMES], MAX_OFFERS, 0.4
    )
    return list(dict.fromkeys([*_repaired(pattern, known), *alike]))[:MAX_OFFERS]


def _repaired(pattern: str, names: Sequence[str]) -> list[str]:
    if len(pattern) > MAX_PATTERN_CHARS or len(braces.names([pattern])) > MAX_EXPANSIONS:
        return []
    sites, colon, op = pattern.partition(":")
    site_words = {word for name in names for word in name.partition(":")[0].split(".")}
    op_words = {word for name in names for word in re.split("[.#]", name.partition(":")[2])}
    respelt = _respelt(sites, site_words), _respelt(op, op_words)
    tries = [(sites, colon + op), (respelt[0], colon + respelt[1])]
    # Try without the first segment, as when `module.layers.*` should be `layers.*`.
    if re.search("[A-Za-z]", rest := respelt[0].partition(".")[2]):
        tries.append((rest, colon + respelt[1]))
    if colon:  # any op of those sites; failing that, the sites themselves
        tries += [(respelt[0], ":*"), (respelt[0], "")]
    for start, end in dict.fromkeys(tries):
        for wider in _widened(start):
            with suppress(ValueError):  # the pattern was split inside braces
                if globs.select(names, wider + end):
                    return [wider + end]
    return []


def _respelt(pattern: str, words: set[str]) -> str:
    """Replaces each word of `pattern` that is not in `words` with the closest word that is."""
    choices = sorted(words)[:MAX_NAMES]

    def respell(word: str) -> str:
        if word in words or not re.fullmatch(r"\w+", word):
            return word
        if word.isdecimal():
            return "*"
        same = [choice for choice in choices if choice.lower() == word.lower()]
        return next(iter(same or difflib.get_close_matches(word, choices, 1)), word)

    return ".".join(map(respell, pattern.split(".")))


def _widened(pattern: str) -> Iterator[str]:
    """Yields broader patterns, to fix a missing prefix (`h.*` for `model.h.*`) or `*` for `**`."""
    deep = ".".join("**" if word == "*" else word for word in pattern.split("."))
    for middle in dict.fromkeys([pattern, deep]):
        yield from (middle, f"**.{middle}", f"{middle}.**", f"**.{middle}.**")

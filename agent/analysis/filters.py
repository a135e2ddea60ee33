"""Reads the site patterns and the ranges that a user gives to a command or to the page."""

from collections.abc import Iterable

from debug_agent.agent.config import globs, units
from debug_agent.agent.errors import AgentError


def matching(names: Iterable[str], pattern: str | None) -> list[str]:
    try:
        return list(names) if pattern is None else globs.select(names, pattern)
    except ValueError as error:
        raise AgentError(f"bad pattern: {error}") from None


def spans(text: str | None, option: str) -> list[tuple[int, int]]:
    """Inclusive ranges; none at all means every number. `option` names the input in an error."""
    try:
        parsed = () if text is None else units.parse_ranges(text)
    except ValueError as error:
        raise AgentError(f"bad {option}: {error}") from None
    return [(first, units.LARGEST if last is None else last) for first, last in parsed]


def within(prefix: str = "--", /, **ranges: str | None) -> str:
    """An SQL condition, made of nothing but column names and parsed numbers.

    Call it as `within(step="100-", rank=None)`. An error then speaks of `--steps`.
    """
    tests = (
        " OR ".join(f"{column} BETWEEN {a} AND {b}" for a, b in spans(text, f"{prefix}{column}s"))
        for column, text in ranges.items()
    )
    return " AND ".join(f"({test})" for test in tests if test) or "true"

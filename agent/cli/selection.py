"""Turns a command's PATTERN and ranges into what a query can use."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from debug_agent.agent.config import globs, units
from debug_agent.agent.config.nearest import nothing_matches
from debug_agent.agent.errors import AgentError
from debug_agent.protos.enums import STATISTICS

if TYPE_CHECKING:
    from debug_agent.agent.store.reader import Store


def matching(names: Iterable[str], pattern: str | None) -> list[str]:
    try:
        return list(names) if pattern is None else globs.select(names, pattern)
    except ValueError as error:
        raise AgentError(f"bad pattern: {error}") from None


def within(column: str, ranges: str | None) -> str:
    """An SQL condition, made of nothing but the column and parsed numbers."""
    try:
        spans = () if ranges is None else units.parse_ranges(ranges)
    except ValueError as error:
        raise AgentError(f"bad --{column}s: {error}") from None
    tests = [f"{column} BETWEEN {a} AND {units.LARGEST if b is None else b}" for a, b in spans]
    return f"({' OR '.join(tests) or 'true'})"


def statistic(word: str) -> str:
    if (chosen := word.strip().lower()) not in STATISTICS:
        raise AgentError(f"{word!r} is not a statistic; use one of {', '.join(STATISTICS)}")
    return chosen


def measured_sites(store: "Store", run: str) -> list[str]:
    return list(store.query("SELECT DISTINCT site FROM stats", run=run)["site"].to_pylist())


def why_no_statistics(run: str, pattern: str | None, known: Sequence[str]) -> str:
    """The message for a selection that matched no rows."""
    if not known:
        return f"run {run} has no statistics; `debug-agent status` says what each probe does"
    if pattern is not None and not matching(known, pattern):
        return nothing_matches(pattern, known)
    return f"run {run} has no statistics for those steps and ranks"

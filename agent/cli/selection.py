"""What the commands that read statistics share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from debug_agent.agent.analysis.filters import matching
from debug_agent.agent.config.nearest import nothing_matches
from debug_agent.agent.errors import AgentError
from debug_agent.protos.enums import STATISTICS

if TYPE_CHECKING:
    from debug_agent.agent.store.reader import Store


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

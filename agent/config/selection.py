"""What probes and rules have in common."""

import re

from pydantic import field_validator

from debug_agent.agent.config import globs
from debug_agent.agent.config.fields import (
    Count,
    FlatPatterns,
    Ranges,
    Section,
    Share,
    SitePatterns,
    Sources,
)
from debug_agent.agent.config.units import covers


class Selection(Section):
    """The keys that choose sites, and when they are watched."""

    match: SitePatterns = ()
    exclude: SitePatterns = ()
    type: FlatPatterns = ()
    op: FlatPatterns = ()
    source: Sources = ()
    ranks: Ranges = ()
    steps: Ranges = ()
    every: Count = 1
    budget: Share | None = None
    runs: FlatPatterns = ()
    enabled: bool = True

    @field_validator("match", "type", "op", "source")
    @classmethod
    def _not_empty(cls, patterns: tuple[object, ...]) -> tuple[object, ...]:
        if not patterns:
            raise ValueError("an empty list matches nothing; add a pattern, or remove the key")
        return patterns

    def is_for_run(self, run: str) -> bool:
        return not self.runs or bool(
            re.fullmatch(globs.flat_regex(self.runs), f"{run}.", re.DOTALL)
        )

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 and covers(self.steps, step)

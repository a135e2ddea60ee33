"""What probes and rules have in common."""

from functools import lru_cache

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
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.selectors import Pattern, Selector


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

    def encode(self) -> wire.Selector:
        return wire.Selector(
            match=globs.site_regex(self.match),
            exclude=globs.site_regex(self.exclude),
            type=globs.flat_regex(self.type),
            op=globs.op_regex(self.op),
            source=[
                wire.SourceLines(file=file, lines=wire.Range(**at._asdict()))
                for file, at in self.source
            ],
        )

    @property
    def selector(self) -> Selector:
        """Matches sites just as the training processes do."""
        return _selector(self)

    def is_for_run(self, run: str) -> bool:
        return (runs := Pattern.decode(globs.flat_regex(self.runs))) is None or runs.matches(run)

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 and covers(self.steps, step)


@lru_cache(maxsize=1024)
def _selector(selection: Selection) -> Selector:
    return Selector.decode(selection.encode())

"""Which sites, steps and ranks a probe or rule chooses. Both sides match with this code."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from debug_agent.protos import wire_pb2 as wire


@dataclass(frozen=True)
class Ranges:
    """Inclusive ranges of numbers; none at all means every number."""

    spans: tuple[tuple[int, float], ...] = ()

    @classmethod
    def decode(cls, ranges: Iterable[wire.Range]) -> "Ranges":
        return cls(tuple((r.first, r.last if r.HasField("last") else float("inf")) for r in ranges))

    def __contains__(self, number: int) -> bool:
        return not self.spans or any(first <= number <= last for first, last in self.spans)

    def end_before(self, number: int) -> bool:
        return bool(self.spans) and all(last < number for _, last in self.spans)


@dataclass(frozen=True)
class Pattern:
    """Globs, as the agent compiled them."""

    regex: re.Pattern[str]

    @classmethod
    def decode(cls, text: str) -> "Pattern | None":
        return cls(re.compile(text, re.DOTALL)) if text else None

    def matches(self, name: str) -> bool:
        return self.regex.fullmatch(name + ".") is not None


@dataclass(frozen=True)
class Selector:
    match: Pattern | None
    exclude: Pattern | None
    type: Pattern | None
    op: Pattern | None
    source: tuple[tuple[str, Ranges], ...]

    @classmethod
    def decode(cls, message: wire.Selector) -> "Selector":
        return cls(
            Pattern.decode(message.match),
            Pattern.decode(message.exclude),
            Pattern.decode(message.type),
            Pattern.decode(message.op),
            tuple((s.file, Ranges.decode([s.lines])) for s in message.source),
        )

    @property
    def chooses_ops(self) -> bool:
        return self.op is not None or bool(self.source)

    def covers(self, name: str, type_name: str) -> bool:
        """Whether a site, or for an op its enclosing site, meets `match`, `exclude` and `type`."""
        return (
            (self.match is None or self.match.matches(name))
            and (self.exclude is None or not self.exclude.matches(name))
            and (self.type is None or self.type.matches(type_name))
        )

    def covers_op(self, op: str, source: str) -> bool:
        if self.op is not None and not self.op.matches(op):
            return False
        path, _, line = source.rpartition(":")
        return not self.source or any(
            f"/{path}".endswith(f"/{file}") and line.isdecimal() and int(line) in lines
            for file, lines in self.source
        )

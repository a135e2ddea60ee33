"""What the name of a Parquet file says, and which files a later one has replaced."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_NAME = re.compile(r"(.+)-(\d{8,})-([0-9a-f]{6})(?:\.to(\d{8,}))?(\.rule)?\.parquet")


class PartName(NamedTuple):
    """A file holds one table's rows from the commits `first` to `last` of one writer."""

    node: str
    writer: str
    """Random, so that files stay apart even if a ledger is lost, or two nodes share a name."""
    first: int
    last: int
    rule: bool = False
    """True if the file holds data kept for a rule's firing, which has its own share of the
    quota."""

    @classmethod
    def parse(cls, name: str) -> "PartName | None":
        if (found := _NAME.fullmatch(name)) is None:
            return None
        node, first, writer, last, rule = found.groups()
        return cls(node, writer, int(first), int(last or first), bool(rule))

    @property
    def stem(self) -> str:
        return f"{self.node}-{self.first:08}-{self.writer}"

    def __str__(self) -> str:
        span = f".to{self.last:08}" if self.last != self.first else ""
        return f"{self.stem}{span}{'.rule' * self.rule}.parquet"


def replaced(names: Iterable[str]) -> set[str]:
    """The files whose commits are all covered by another file from the same writer.

    Readers skip them, so publishing a compacted file replaces its inputs atomically.
    """
    parsed = [(part, name) for name in names if (part := PartName.parse(name))]
    parsed.sort(key=lambda item: (item[0].first, -item[0].last, not item[0].rule))
    covered: dict[tuple[str, str], int] = {}
    found = set()
    for part, name in parsed:
        if part.last > covered.get((part.node, part.writer), -1):
            covered[part.node, part.writer] = part.last
        elif not part.rule:
            found.add(name)
    return found

"""Keeps what one node has stored for one run within `[store] max_bytes`."""

import bisect
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from debug_agent.agent.store.files import Files, Unreachable
from debug_agent.agent.store.layout import TENSORS
from debug_agent.agent.store.parquet import Commits
from debug_agent.agent.store.parts import PartName, replaced
from debug_agent.agent.store.schemas import SCHEMAS

RULES_SHARE = 0.25


@dataclass(eq=False)
class Part:
    """One Parquet file, with the tensors that it lists."""

    table: str
    name: PartName
    path: str
    size: int
    tensors: list[str] = field(default_factory=list)
    commits: Commits = ()
    """Set only for the files that this writer may compact."""
    level: int = 0
    """How often its rows have been compacted."""

    def rows(self, files: Files) -> int:
        if self.commits:
            return sum(rows for _, rows in self.commits)
        try:
            with files.open(self.path) as file:
                return int(pq.read_metadata(file).num_rows)
        except Unreachable:
            raise
        except (OSError, pa.ArrowException):
            return len(self.tensors)


class Quota:
    def __init__(self, files: Files, directory: str, node: str) -> None:
        self.replaced: dict[str, float] = {}
        """Files that readers no longer list but may still be reading, and since when."""
        parts = []
        for table in SCHEMAS:
            sizes = files.sizes(f"{directory}/{table}")
            old = replaced(sizes)
            for file, size in sizes.items():
                if (name := PartName.parse(file)) is None or name.node != node:
                    continue
                if file in old:
                    self.replaced[f"{directory}/{table}/{file}"] = time.monotonic()
                else:
                    parts.append(Part(table, name, f"{directory}/{table}/{file}", size))
        self.parts = sorted(parts, key=_age)
        """Oldest first."""
        self._find_tensors(files, f"{directory}/{TENSORS}", node)
        self.used = sum(part.size for part in parts)

    def add(self, part: Part) -> None:
        bisect.insort(self.parts, part, key=_age)
        self.used += part.size

    def forget(self, part: Part) -> None:
        self.parts.remove(part)
        self.used -= part.size

    def victims(self, incoming: int, limit: int) -> Iterator[Part]:
        """The files to delete so that `incoming` more bytes fit.

        Tables not named here are kept: they are small, and needed to interpret the rest.
        """
        excess = self.used + incoming - limit
        if excess <= 0:
            return
        for part in (
            *self._routine("dumps"),
            *self._beyond_the_rules_share(limit),
            *self._routine("stats", "histograms", "spans"),
            *self._routine("notes"),
        ):
            yield part
            if (excess := excess - part.size) <= 0:
                return

    def _routine(self, *tables: str) -> Iterable[Part]:
        return (part for part in self.parts if part.table in tables and not part.name.rule)

    def _beyond_the_rules_share(self, limit: int) -> Iterable[Part]:
        """The rule files that exceed `RULES_SHARE`. The oldest are kept, since the first fault
        explains the later ones."""
        room, beyond = limit * RULES_SHARE, []
        for part in sorted(
            (p for p in self.parts if p.name.rule), key=lambda p: p.table == "dumps"
        ):
            if part.size <= room:
                room -= part.size
            else:
                beyond.append(part)
        return reversed(beyond)

    def _find_tensors(self, files: Files, directory: str, node: str) -> None:
        dumps = sorted((p for p in self.parts if p.table == "dumps"), key=lambda p: p.name.rule)
        owners = {
            (part.name.writer, commit): part
            for part in dumps
            for commit in range(part.name.first, part.name.last + 1)
        }
        for file, size in files.sizes(directory).items():
            name = PartName.parse(f"{file.rpartition('-')[0]}.parquet")
            if name is None or name.node != node:
                continue
            if part := owners.get((name.writer, name.first)):
                part.tensors.append(f"{directory}/{file}")
                part.size += size
            else:  # orphaned by an interrupted commit
                files.remove(f"{directory}/{file}")


def _age(part: Part) -> int:
    return part.name.first

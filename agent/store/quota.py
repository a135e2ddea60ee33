"""Keeps what one node has stored for one run within `[store] max_bytes`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from debug_agent.agent.store.files import Files
from debug_agent.agent.store.layout import TENSORS
from debug_agent.agent.store.schemas import SCHEMAS

EVICTION_ORDER = (("dumps",), ("stats", "spans"), ("notes",))
"""Sites, graphs and events stay: they are small, and explain the rest."""


@dataclass
class Part:
    """One Parquet file, with the tensors that it lists."""

    table: str
    path: str
    size: int
    tensors: list[str] = field(default_factory=list)

    def rows(self, files: Files) -> int:
        try:
            with files.open(self.path) as file:
                return int(pq.read_metadata(file).num_rows)
        except (OSError, pa.ArrowException):
            return len(self.tensors)

    def remove(self, files: Files) -> None:
        for path in (self.path, *self.tensors):  # in this order, no row lacks its tensor
            files.remove(path)


class Quota:
    def __init__(self, files: Files, directory: str, node: str) -> None:
        found = {
            (name.removesuffix(".parquet"), table): Part(table, f"{directory}/{table}/{name}", size)
            for table in SCHEMAS
            for name, size in files.sizes(f"{directory}/{table}").items()
            if name.startswith(node)
        }
        for name, size in files.sizes(f"{directory}/{TENSORS}").items():
            path = f"{directory}/{TENSORS}/{name}"
            if part := found.get((name.rpartition("-")[0], "dumps")):
                part.tensors.append(path)
                part.size += size
            elif name.startswith(node):  # its commit was cut short
                files.remove(path)
        self._parts = {part.path: part for _, part in sorted(found.items())}  # oldest first
        self.used = sum(part.size for part in found.values())

    def add(self, part: Part) -> None:
        self._parts[part.path] = part
        self.used += part.size

    def forget(self, part: Part) -> None:
        self.used -= self._parts.pop(part.path).size

    def victims(self, incoming: int, limit: int) -> Iterator[Part]:
        """What must go for `incoming` more bytes to fit."""
        excess = self.used + incoming - limit
        for tables in EVICTION_ORDER:
            for part in self._parts.values():
                if excess <= 0:
                    return
                if part.table in tables:
                    excess -= part.size
                    yield part

"""The files of one commit, made ready in the staging directory."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from debug_agent.agent.store import layout, parquet
from debug_agent.agent.store.files import Files, Unreachable
from debug_agent.agent.store.ledger import Steps
from debug_agent.agent.store.parts import PartName
from debug_agent.agent.store.quota import Part
from debug_agent.agent.store.staging import Staging, duplicate


class Commit:
    """The pending file operations of one commit. A failure leaves the rest here for a retry."""

    def __init__(self, files: Files, staging: Staging, directory: str) -> None:
        self.moves: list[tuple[Path, str, Part | None]] = []
        self.victims: list[Part] = []
        """The files to delete for the quota, once the new files are published."""
        self.replaced: list[Part] = []
        self._files = files
        self._staging = staging
        self._directory = directory
        self._staged: list[Path] = []

    def add(
        self,
        table: str,
        name: PartName,
        pieces: Iterable[pa.Table],
        commits: parquet.Commits = (),
    ) -> Part:
        rows = parquet.write(staged := self._new_path(), table, pieces, commits)
        part = Part(table, name, f"{self._directory}/{table}/{name}", staged.stat().st_size)
        part.commits = commits or [(name.first, rows)]
        self.moves.append((staged, part.path, part))
        return part

    def add_dumps(self, name: PartName, dumps: Sequence[tuple[pa.Table, Path | None]]) -> Part:
        rows, sizes = [], {}
        for number, (row, tensor) in enumerate(dumps):
            if tensor is not None:
                path = f"{self._directory}/{layout.TENSORS}/{name.stem}-{number}.safetensors"
                # Keep the original file: if the commit fails, the spool needs it.
                duplicate(tensor, staged := self._new_path())
                self.moves.append((staged, path, None))
                sizes[path] = staged.stat().st_size
                row = row.set_column(row.column_names.index("file"), "file", [[path]])
            rows.append(row)
        part = self.add("dumps", name, rows)
        part.tensors, part.size = list(sizes), part.size + sum(sizes.values())
        return part

    def merge(self, parts: Sequence[Part]) -> None:
        table, name = parts[0].table, parts[0].name._replace(last=parts[-1].name.last)
        pieces = (rows for part in parts for rows in parquet.read(self._files, part.path, table))
        merged = self.add(table, name, pieces, [c for part in parts for c in part.commits])
        merged.level = parts[0].level + 1
        merged.tensors = [path for part in parts for path in part.tensors]
        if merged.tensors:
            merged.size = sum(part.size for part in parts)
        self.replaced += parts

    def evict(self, part: Part, firings: Sequence[Steps]) -> int:
        """Marks `part` for deletion and returns how many rows are lost. Statistics from the steps
        of a rule's firing are kept, in a new file."""
        self.victims.append(part)
        rows = part.rows(self._files)
        if part.table not in ("stats", "histograms") or part.name.rule or not firings:
            return rows
        step = pc.field("step")
        wanted = reduce(or_, ((step >= first) & (step <= last) for first, last in firings))
        try:
            kept = [own.filter(wanted) for own in parquet.read(self._files, part.path, part.table)]
        except Unreachable:
            raise
        except (OSError, ValueError, pa.ArrowException):  # it is gone, or damaged
            return rows
        if any(map(len, kept)):
            self.add(part.table, part.name._replace(rule=True), kept)
        return rows - sum(map(len, kept))

    def abandon(self) -> None:
        for path in self._staged:
            path.unlink(missing_ok=True)

    def _new_path(self) -> Path:
        self._staged.append(self._staging.new_path())
        return self._staged[-1]

"""`verify`: reads every table and dump of a store, and finds those that are damaged or missing."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from debug_agent.agent.store import parquet, tensors, views
from debug_agent.agent.store.files import Files, is_inside
from debug_agent.agent.store.reader import Store


@dataclass
class Findings:
    sound: int = 0
    """How many files match their checksum."""
    without_checksum: int = 0
    """How many can be read, but were written before files had one."""
    damaged: list[dict[str, str]] = field(default_factory=list)
    """Each has a `file` and a `problem`."""

    def count(self, has_checksum: bool) -> None:
        self.sound += has_checksum
        self.without_checksum += not has_checksum


def verify(store: Store, run: str | None, progress: Callable[[str], None]) -> Findings:
    """Checks one run, or all. Files that an agent removes meanwhile are skipped."""
    findings, files = Findings(), store.files
    with files.reading():
        for table, paths in store.table_files(run).items():
            for number, path in enumerate(paths, 1):
                progress(f"checking {table}: file {number} of {len(paths)}")
                with suppress(FileNotFoundError):
                    for row in _check_table(files, table, path, findings):
                        _check_tensor(files, row, path, findings)
    return findings


def _check_table(files: Files, table: str, path: str, findings: Findings) -> list[dict[str, Any]]:
    """Returns the dumps that the file lists."""
    data, dumps = files.read(path), []
    try:
        has_checksum = parquet.check(data)
        if table == "dumps" or not has_checksum:
            for piece in parquet.decode(data, table):
                if table == "dumps":
                    dumps += piece.select(["file", "dtype", "shape"]).to_pylist()
        if not has_checksum:
            views.check_readable(data, table)
    except ValueError as error:
        findings.damaged.append({"file": path, "problem": str(error)})
        return []
    findings.count(has_checksum)
    return dumps


def _check_tensor(files: Files, row: dict[str, Any], listed_in: str, findings: Findings) -> None:
    path = row["file"] or ""
    if not is_inside(path):
        findings.damaged.append({"file": listed_in, "problem": f"it names the file {path!r}"})
        return
    try:
        data = files.read(path)
        if not (has_checksum := tensors.check(data)):
            tensors.decode(data, row["dtype"], row["shape"])
        findings.count(has_checksum)
    except FileNotFoundError:
        if files.exists(listed_in):  # the quota removes a dump's row before its tensor
            findings.damaged.append({"file": path, "problem": "it is missing"})
    except (ValueError, TypeError) as error:
        findings.damaged.append({"file": path, "problem": str(error)})

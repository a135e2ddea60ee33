"""`gc`: chooses whole runs to remove, oldest first, and removes them."""

import time
from dataclasses import dataclass

from debug_agent.agent.store import layout, roster
from debug_agent.agent.store.files import Files
from debug_agent.agent.store.ledger import read_ledgers


@dataclass(frozen=True)
class StoredRun:
    name: str
    directory: str
    size: int
    updated: float
    live: bool
    """True if one of the run's ranks is attached to a live agent."""


def list_runs(files: Files) -> list[StoredRun]:
    """Oldest first."""
    live = {
        layout.run_directory(process.report.identity.run)
        for node in roster.read_roster(files).values()
        if roster.is_alive(node)
        for process in node.processes
        if process.connected or node.spooled_bytes
    }
    runs = []
    for directory in (f"{layout.RUNS}/{name}" for name in files.names(layout.RUNS)):
        size, written = files.usage(directory)
        ledgers = list(read_ledgers(files, directory).values())
        name = ledgers[0].run if ledgers else directory.partition("/")[2]
        updated = max((ledger.updated for ledger in ledgers), default=written)
        if size or files.is_local:
            runs.append(StoredRun(name, directory, size, updated, directory in live))
    return sorted(runs, key=lambda run: run.updated)


def choose(
    runs: list[StoredRun], older_than: float | None, max_bytes: int | None
) -> list[StoredRun]:
    total, chosen = sum(run.size for run in runs), []
    for run in runs:
        old = older_than is not None and time.time() - run.updated > older_than
        if not run.live and (old or (max_bytes is not None and total > max_bytes)):
            chosen.append(run)
            total -= run.size
    return chosen


def remove(files: Files, run: StoredRun) -> None:
    """Deletes tensors and ledgers last, so that an interrupted removal leaves no dump row without
    its tensor, and the run's age is still known."""
    last = (layout.TENSORS, layout.NODES)
    for name in ("dumps", *(n for n in files.names(run.directory) if n not in last), *last):
        files.remove_tree(f"{run.directory}/{name}")
    files.remove_tree(run.directory)


def forget_dead_nodes(files: Files, older_than: float) -> None:
    for path, node in roster.read_roster(files).items():
        if not roster.is_alive(node) and time.time() - node.time > older_than:
            files.remove(path)

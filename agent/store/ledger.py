"""Records what one node has stored for one run, so that a resent batch is not stored twice."""

import logging

from pydantic import BaseModel, NonNegativeInt, ValidationError

from debug_agent.agent.store.files import Files
from debug_agent.agent.store.layout import NODES, run_directory

log = logging.getLogger("debug_agent.store")

Marks = dict[str, int]
"""For one table: the sequence number of the last stored batch, by stream."""

Steps = tuple[int, int]
"""An inclusive range of steps."""

MAX_FIRINGS = 64


class Intent(BaseModel):
    """Written before `file` is published: its `marks` hold if, and only if, the file exists."""

    file: str
    marks: Marks
    removes: list[str] = []
    """Files evicted by this commit, whose rows `file` reports as dropped."""


class Ledger(BaseModel):
    run: str
    updated: float = 0.0
    commits: NonNegativeInt = 0
    attempts: dict[str, int] = {}
    """By "stream/rank"."""
    marks: dict[str, Marks] = {}
    intents: dict[str, Intent] = {}
    firings: list[Steps] = []
    """Step ranges of rule firings. The quota keeps their statistics longer than the rest."""

    def add_firing(self, steps: Steps) -> None:
        known = any(first <= steps[0] and steps[1] <= last for first, last in self.firings)
        if not known and len(self.firings) < MAX_FIRINGS:
            self.firings.append(steps)

    def settle(self, file: str) -> None:
        for table, intent in list(self.intents.items()):
            if intent.file == file:
                self.marks.setdefault(table, {}).update(self.intents.pop(table).marks)

    def recover(self, files: Files) -> None:
        inside = f"{run_directory(self.run)}/"
        for intent in list(self.intents.values()):
            if files.exists(intent.file):
                self.settle(intent.file)
                for path in intent.removes:
                    if path.startswith(inside) and ".." not in path.split("/"):
                        files.remove(path)
        self.intents.clear()


def read_ledgers(files: Files, directory: str) -> dict[str, Ledger]:
    """A run's ledgers, by node. A damaged ledger is logged and skipped."""
    ledgers = {}
    for name in files.names(f"{directory}/{NODES}"):
        path = f"{directory}/{NODES}/{name}"
        try:
            ledger = Ledger.model_validate_json(files.read(path))
        except FileNotFoundError:
            continue
        except ValidationError:
            ledger = None
        if ledger is not None and run_directory(ledger.run) == directory:
            ledgers[name.removesuffix(".json")] = ledger
        else:
            log.warning("skipping the damaged file %s/%s", files.url, path)
    return ledgers

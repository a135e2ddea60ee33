"""What one node has stored for one run. It is how a batch that is sent again is stored once."""

import logging

from pydantic import BaseModel, ValidationError

from debug_agent.agent.store.files import Files
from debug_agent.agent.store.layout import NODES

log = logging.getLogger("debug_agent.store")

Marks = dict[str, int]
"""By stream, the last batch whose rows for one table are stored."""


class Intent(BaseModel):
    """Written before `file` is published: its `marks` hold if, and only if, the file exists."""

    file: str
    marks: Marks


class Ledger(BaseModel):
    run: str
    updated: float = 0.0
    commits: int = 0
    attempts: dict[str, int] = {}
    """By "stream/rank"."""
    marks: dict[str, Marks] = {}
    intents: dict[str, Intent] = {}

    def settle(self, table: str) -> None:
        self.marks.setdefault(table, {}).update(self.intents.pop(table).marks)

    def recover(self, files: Files) -> None:
        for table, intent in list(self.intents.items()):
            if files.exists(intent.file):
                self.settle(table)
        self.intents.clear()


def read_ledgers(files: Files, run_directory: str) -> dict[str, Ledger]:
    """By node. A damaged one is named and skipped."""
    ledgers = {}
    for name in files.names(f"{run_directory}/{NODES}"):
        path = f"{run_directory}/{NODES}/{name}"
        try:
            ledgers[name.removesuffix(".json")] = Ledger.model_validate_json(files.read(path))
        except FileNotFoundError:
            continue
        except ValidationError:
            log.warning("skipping the damaged file %s/%s", files.url, path)
    return ledgers

"""The files through which a run's nodes communicate: a note with each node's state, and pages of
fingerprints for `rank_drift`. They live in the store; a node writes only its own."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from debug_agent.agent.daemon.blocking import in_background
from debug_agent.agent.daemon.cluster.notes import Note
from debug_agent.agent.store import layout
from debug_agent.agent.store.writer import StoreWriter

ANSWER_SECONDS = 3.0


class Board:
    """Reads and writes those files, with a timeout. A call returns False if the store fails or is
    slow, or if an earlier call is still running."""

    def __init__(self, store: StoreWriter, run: str) -> None:
        self.notes: dict[str, Note] = {}
        self.pages: deque[bytes] = deque()
        """Other nodes' pages that wait to be decoded. Each page is read only once."""
        self._store = store
        self._notes = f"{layout.run_directory(run)}/{layout.BOARD}"
        self._pages = f"{layout.run_directory(run)}/{layout.FINGERPRINTS}"
        self._versions: dict[str, str] = {}
        self._pages_read: set[str] = set()
        self._pages_written: deque[tuple[float, str]] = deque()
        self._busy: asyncio.Future[bool] | None = None

    async def read_all(self) -> bool:
        return await self._call(self._read_all)

    async def read(self, node: str) -> bool:
        return await self._call(lambda: self._read(f"{node}.json"))

    async def write(self, note: Note) -> bool:
        path, data = f"{self._notes}/{note.node}.json", note.model_dump_json().encode()
        return await self._call(lambda: self._store.staging.put(path, data, durably=False))

    async def read_pages(self) -> bool:
        return await self._call(self._read_pages)

    async def write_page(self, page: bytes) -> bool:
        path = f"{self._pages}/{self._store.node}-{time.time_ns()}-{os.urandom(3).hex()}"
        self._pages_written.append((time.monotonic(), path))
        return await self._call(lambda: self._store.staging.put(path, page, durably=False))

    async def remove_pages(self, age: float) -> None:
        def remove() -> None:
            while self._pages_written and time.monotonic() - self._pages_written[0][0] >= age:
                self._store.files.remove(self._pages_written[0][1])
                self._pages_written.popleft()

        if self._pages_written:
            await self._call(remove)

    async def _call(self, work: Callable[[], None]) -> bool:
        def succeeds() -> bool:
            with suppress(OSError):  # the store's writer already reports failures to `status`
                work()
                return True
            return False

        if self._busy is not None and not self._busy.done():
            return False
        self._busy = in_background(succeeds)
        done, _ = await asyncio.wait([self._busy], timeout=ANSWER_SECONDS)
        return bool(done) and self._busy.result()

    def _read_all(self) -> None:
        for name, entry in self._store.files.entries(self._notes).items():
            if self._versions.get(name) != entry.version:
                self._read(name)
                self._versions[name] = entry.version

    def _read(self, name: str) -> None:
        with suppress(FileNotFoundError, ValidationError):
            note = Note.model_validate_json(self._store.files.read(f"{self._notes}/{name}"))
            if name == f"{note.node}.json":
                self.notes = self.notes | {note.node: note}  # a new dict: another thread reads it

    def _read_pages(self) -> None:
        names = self._store.files.names(self._pages)
        self._pages_read.intersection_update(names)
        for name in names:
            if name not in self._pages_read and not name.startswith(self._store.node):
                with suppress(FileNotFoundError):
                    self.pages.append(self._store.files.read(f"{self._pages}/{name}"))
                self._pages_read.add(name)

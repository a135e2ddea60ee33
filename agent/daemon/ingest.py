"""Gathers batches, commits them together, and only then acknowledges them."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from debug_agent.agent.config.loader import Loaded
from debug_agent.agent.config.redaction import public_text
from debug_agent.agent.daemon.archive import Attempts
from debug_agent.agent.daemon.committer import StoreCommitter
from debug_agent.agent.daemon.decode import BadMessage, Rows, decode_batch
from debug_agent.agent.daemon.load import Arrival, Load
from debug_agent.agent.daemon.peers import Origin, Peer, Peers
from debug_agent.agent.daemon.upload import Upload
from debug_agent.agent.store.ledger import Steps
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.tables import MAX_NAME_CHARS, ROW_BYTES, STAMP

log = logging.getLogger("debug_agent")

COMMIT_BYTES = 16 << 20
MAX_WAITING_BYTES = 24 << 20
"""Past this we stop reading, and the adapters' own bounded queues take over."""
RETRY_SECONDS = 1.0

Listener = Callable[[str, Origin, Mapping[str, Rows]], None]
"""Called once for each new batch, with the run's name, the sending process and the tables."""


@dataclass
class _Waiting:
    """What has arrived since the last commit began."""

    load: Load = field(default_factory=Load)
    peers: dict[Peer, int] = field(default_factory=dict)
    row_bytes: int = 0
    tensor_bytes: int = 0


class Ingest:
    def __init__(self, committer: StoreCommitter, loaded: Loaded, peers: Peers) -> None:
        self.committer = committer
        self.listeners: list[Listener] = []
        self.received: Counter[str] = Counter()
        """The number of rows received, by table."""
        self._peers = peers
        self._stream, self._sequence = os.urandom(16).hex(), 0
        self._waiting = _Waiting()
        self._writing: _Waiting | None = None
        self._committing = asyncio.Lock()
        self._due = asyncio.Event()
        committer.on_attempts = self._note_attempts
        self.configure(loaded)

    def configure(self, loaded: Loaded) -> None:
        self._config = loaded.config
        self.committer.settings = loaded.config.store
        self._waiting.load.configs[loaded.hash] = public_text(loaded)
        self.commit_soon()

    def commit_soon(self) -> None:
        self._due.set()

    async def begin_upload(self, subject: wire.Subject) -> Upload:
        max_bytes = self._config.store.max_bytes
        upload = Upload(subject, self.committer.staging, max_bytes)
        # The quota removes whole commits, so one must stay a small part of it.
        while (held := self._waiting.tensor_bytes) and held + upload.size > max_bytes // 4:
            await self._make_durable_or_pause()
        return upload

    async def accept(self, peer: Peer, batch: wire.Batch, upload: Upload | None) -> None:
        """Queues a batch for the next commit. On success, it owns `upload`'s file."""
        if not 0 < len(batch.identity.run) <= 8 * MAX_NAME_CHARS:
            raise BadMessage("a batch must name its run")
        if upload is not None:
            upload.check_belongs_to(batch)
        elif any(table.name == "dumps" for table in batch.tables):
            raise BadMessage("a dump's row must follow its chunks")
        while self._waiting.row_bytes > MAX_WAITING_BYTES:
            await self._make_durable_or_pause(only_if_full=True)
        if batch.sequence > peer.received:
            self._add(peer, batch, upload)
        elif upload is not None:
            upload.discard()

    def record(
        self, run: str, origin: Origin, row: Mapping[str, Any], table: str = "events"
    ) -> None:
        """Queues a row that the agent itself has created about a process."""
        self._sequence += 1
        tables = {table: Rows.single(table, row)}
        self._queue(run, origin, self._stream, self._sequence, tables, None)

    async def make_durable(self, only_if_full: bool = False) -> bool:
        """Writes all received batches to the store or the spool. On failure, returns False and
        keeps them for the next try."""
        # Shielded: a caller that hangs up must not release the lock while a thread still writes.
        return await asyncio.shield(self._make_durable(only_if_full))

    async def commit(self) -> bool:
        """Like `make_durable`, but True only once the records are in the store itself, not the
        spool."""
        durable = await self.make_durable()
        if not await asyncio.shield(self.committer.catch_up()):
            return False
        return durable or await self.make_durable()

    async def keep_committing(self) -> None:
        while True:
            # Commit often early in a run, when the user is watching, and later less often, to limit
            # the number of files.
            ages = [time.monotonic() - peer.since for peer in self._peers if peer.connections]
            with suppress(TimeoutError):
                async with asyncio.timeout(min(max(min(ages, default=0) / 60, 1), 15)):
                    await self._due.wait()
            self._due.clear()
            await self._make_durable_or_pause()

    async def keep_tidying(self) -> None:
        """Replays the spool and compacts. This is a separate task, so that commits can still go to
        the spool while it waits for the store."""
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            if await asyncio.shield(self.committer.catch_up()) and self._writing is None:
                live = {run for peer in self._peers if peer.connections for run, _ in peer.attempts}
                await self.committer.tidy(live)

    def _add(self, peer: Peer, batch: wire.Batch, upload: Upload | None) -> None:
        run, origin, tables = (
            batch.identity.run,
            peer.origin(batch.identity.rank),
            decode_batch(batch),
        )
        if upload is not None and upload.failure:
            message = f"a dump of {upload.subject.site} was dropped: {upload.failure}"
            log.warning("%s: %s", peer, message)
            tables = _dropped_dump(tables["dumps"], message)
        self._queue(run, origin, origin.stream, batch.sequence, tables, upload)
        self._waiting.peers[peer] = peer.received = batch.sequence
        peer.unstored_rows += sum(rows.count for rows in tables.values())
        # The adapter keeps what we have not acknowledged, and must not run out of room for it.
        crowded = peer.unstored_rows * ROW_BYTES > self._config.queue.rows // 4
        if upload is not None or crowded or (run, origin.rank) not in peer.attempts:
            self.commit_soon()
        peer.attempts.setdefault((run, origin.rank), 0)
        for listener in self.listeners:
            listener(run, origin, tables)

    def _queue(
        self,
        run: str,
        origin: Origin,
        stream: str,
        sequence: int,
        tables: Mapping[str, Rows],
        upload: Upload | None,
    ) -> None:
        stored = {name: rows for name, rows in tables.items() if name in SCHEMAS}
        if not stored:
            return
        tensor, firings = upload.path if upload else None, self._firings(tables.get("events"))
        arrival = Arrival(
            run, origin.rank, origin.host, origin.stream, stream, sequence, stored, tensor, firings
        )
        self.received.update({name: rows.count for name, rows in stored.items()})
        self._waiting.load.arrivals.append(arrival)
        self._waiting.row_bytes += arrival.size
        self._waiting.tensor_bytes += upload.size if upload and tensor else 0
        if firings or self._waiting.row_bytes > COMMIT_BYTES:
            self.commit_soon()

    def _firings(self, events: Rows | None) -> tuple[Steps, ...]:
        found = set()
        for row in events.where("kind", "rule") if events else ():
            if events and (rule := self._config.rule.get(events.value("cause", row))):
                step = max(events.value("step", row) or 0, 0)
                found.add((max(step - rule.lookback, 0), step))
        return tuple(sorted(found))

    def _note_attempts(self, attempts: Attempts) -> None:
        for (run, stream, rank), attempt in attempts.items():
            if peer := self._peers.get(stream):
                peer.attempts[run, rank] = attempt

    async def _make_durable(self, only_if_full: bool) -> bool:
        async with self._committing:
            if not await self._write():  # first retry what a failed commit left
                return False
            if only_if_full and self._waiting.row_bytes <= MAX_WAITING_BYTES:
                return True
            self._writing, self._waiting = self._waiting, _Waiting()
            for peer in self._writing.peers:
                peer.unstored_rows = 0
            return await self._write()

    async def _write(self) -> bool:
        if (work := self._writing) is None:
            return True
        if any(arrival.tensor for arrival in work.load.arrivals):
            await asyncio.to_thread(_drop_deleted_dumps, work.load)
        if work.load and not await self.committer.deliver(work.load):
            return False
        self._writing = None
        for arrival in work.load.arrivals:
            if arrival.tensor is not None:
                with suppress(OSError):
                    arrival.tensor.unlink()
        for peer, sequence in work.peers.items():
            peer.durable = sequence
            peer.wake()
        return True

    async def _make_durable_or_pause(self, only_if_full: bool = False) -> None:
        if not await self.make_durable(only_if_full):
            await asyncio.sleep(RETRY_SECONDS)


def _dropped_dump(dump: Rows, message: str) -> dict[str, Rows]:
    """The tables that are stored in place of a dump's row."""
    event = {"kind": "dropped", "cause": "dumps", "message": message, "count": 1}
    stamp = {column: dump.value(column, 0) for column in STAMP}
    return {"events": Rows.single("events", stamp | event)}


def _drop_deleted_dumps(load: Load) -> None:
    """Replaces dumps whose staged file is gone with `dropped` events. Staged files are deleted
    along with a local store, and must not block the other rows."""
    for number, arrival in enumerate(load.arrivals):
        # Any other failure is the store's, and the write that follows reports it.
        with suppress(OSError):
            if arrival.tensor is not None and not arrival.tensor.exists():
                message = "a dump was dropped: its file was deleted before it was stored"
                log.warning("run %r rank %d: %s", arrival.run, arrival.rank, message)
                tables = _dropped_dump(arrival.tables["dumps"], message)
                load.arrivals[number] = replace(arrival, tables=tables, tensor=None)

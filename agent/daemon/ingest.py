"""Gathers batches, commits them together, and only then acknowledges them."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from debug_agent.agent.config.loader import Loaded
from debug_agent.agent.config.redaction import public_text
from debug_agent.agent.daemon.archive import Attempts
from debug_agent.agent.daemon.courier import Courier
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
"""Is given a run's name, a process, and the tables of a batch that has not come before."""


@dataclass
class _Waiting:
    """What has arrived since the last commit began."""

    load: Load = field(default_factory=Load)
    peers: dict[Peer, int] = field(default_factory=dict)
    row_bytes: int = 0
    tensor_bytes: int = 0


class Ingest:
    def __init__(self, courier: Courier, loaded: Loaded, peers: Peers) -> None:
        self.courier = courier
        self.listeners: list[Listener] = []
        self.received: Counter[str] = Counter()
        """Rows, by table."""
        self._peers = peers
        self._stream, self._sequence = os.urandom(16).hex(), 0
        self._waiting = _Waiting()
        self._writing: _Waiting | None = None
        self._committing = asyncio.Lock()
        self._due = asyncio.Event()
        courier.on_attempts = self._note_attempts
        self.configure(loaded)

    def configure(self, loaded: Loaded) -> None:
        self._config = loaded.config
        self.courier.settings = loaded.config.store
        self._waiting.load.configs[loaded.hash] = public_text(loaded)
        self.hurry()

    def hurry(self) -> None:
        self._due.set()

    async def begin_upload(self, subject: wire.Subject) -> Upload:
        max_bytes = self._config.store.max_bytes
        upload = Upload(subject, self.courier.staging, max_bytes)
        # The quota removes whole commits, so one must stay a small part of it.
        while (held := self._waiting.tensor_bytes) and held + upload.size > max_bytes // 4:
            await self._secure_or_pause()
        return upload

    async def accept(self, peer: Peer, batch: wire.Batch, upload: Upload | None) -> None:
        """Takes over the upload's file if it returns."""
        if not 0 < len(batch.identity.run) <= 8 * MAX_NAME_CHARS:
            raise BadMessage("a batch must name its run")
        if upload is not None:
            upload.check_belongs_to(batch)
        elif any(table.name == "dumps" for table in batch.tables):
            raise BadMessage("a dump's row must follow its chunks")
        while self._waiting.row_bytes > MAX_WAITING_BYTES:
            await self._secure_or_pause(only_if_full=True)
        if batch.sequence > peer.received:
            self._add(peer, batch, upload)
        elif upload is not None:
            upload.discard()

    def record(self, run: str, origin: Origin, event: Mapping[str, Any]) -> None:
        """Stores a row of `events` in which the agent says something about a process."""
        self._sequence += 1
        tables = {"events": Rows.single("events", event)}
        self._queue(run, origin, self._stream, self._sequence, tables, None)

    async def secure(self, only_if_full: bool = False) -> bool:
        """Makes all that has arrived durable. False if that failed; nothing is lost by it."""
        # Shielded: a caller that hangs up must not release the lock while a thread still writes.
        return await asyncio.shield(self._secure(only_if_full))

    async def commit(self) -> bool:
        """Like `secure`, but the spool is not enough."""
        secured = await self.secure()
        if not await asyncio.shield(self.courier.catch_up()):
            return False
        return secured or await self.secure()

    async def keep_committing(self) -> None:
        while True:
            # A young run is being looked at; a long one should not make too many files.
            ages = [time.monotonic() - peer.since for peer in self._peers if peer.connections]
            with suppress(TimeoutError):
                async with asyncio.timeout(min(max(min(ages, default=0) / 60, 1), 15)):
                    await self._due.wait()
            self._due.clear()
            await self._secure_or_pause()

    async def keep_tidying(self) -> None:
        """Apart from committing, which must go on into the spool while this waits for the store."""
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            if await asyncio.shield(self.courier.catch_up()) and self._writing is None:
                live = {run for peer in self._peers if peer.connections for run, _ in peer.attempts}
                await self.courier.tidy(live)

    def _add(self, peer: Peer, batch: wire.Batch, upload: Upload | None) -> None:
        run, origin, tables = (
            batch.identity.run,
            peer.origin(batch.identity.rank),
            decode_batch(batch),
        )
        if upload is not None and upload.failure:
            message = f"a dump of {upload.subject.site} was dropped: {upload.failure}"
            log.warning("%s: %s", peer, message)
            event = {"kind": "dropped", "cause": "dumps", "message": message, "count": 1}
            stamp = {column: tables["dumps"].value(column, 0) for column in STAMP}
            tables = {"events": Rows.single("events", stamp | event)}
        self._queue(run, origin, origin.stream, batch.sequence, tables, upload)
        self._waiting.peers[peer] = peer.received = batch.sequence
        peer.unstored_rows += sum(rows.count for rows in tables.values())
        # The adapter keeps what we have not acknowledged, and must not run out of room for it.
        crowded = peer.unstored_rows * ROW_BYTES > self._config.queue.rows // 4
        if upload is not None or crowded or (run, origin.rank) not in peer.attempts:
            self.hurry()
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
            self.hurry()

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

    async def _secure(self, only_if_full: bool) -> bool:
        async with self._committing:
            if not await self._write():  # what an earlier try has left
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
        if work.load and not await self.courier.deliver(work.load):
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

    async def _secure_or_pause(self, only_if_full: bool = False) -> None:
        if not await self.secure(only_if_full):
            await asyncio.sleep(RETRY_SECONDS)

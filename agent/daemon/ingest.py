"""Gathers batches, commits them to the store together, and only then acknowledges them."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from debug_agent.agent.config.loader import Loaded
from debug_agent.agent.daemon.decode import BadMessage, decode_batch
from debug_agent.agent.daemon.peers import Peer, Peers
from debug_agent.agent.daemon.upload import Upload
from debug_agent.agent.store.schemas import dropped_event
from debug_agent.agent.store.writer import Delivery, RunWriter, StoreWriter
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.tables import MAX_NAME_CHARS, ROW_BYTES

log = logging.getLogger("debug_agent")

T = TypeVar("T")

COMMIT_BYTES = 32 << 20
MAX_WAITING_BYTES = 96 << 20
"""Past this we stop reading, and the adapters' own bounded queues take over."""
RETRY_SECONDS = 1.0


@dataclass
class _Waiting:
    """What has arrived since the last commit began."""

    deliveries: dict[str, list[Delivery]] = field(default_factory=dict)
    peers: dict[Peer, int] = field(default_factory=dict)
    configs: dict[str, str] = field(default_factory=dict)
    row_bytes: int = 0
    tensor_bytes: int = 0


class Ingest:
    def __init__(self, store: StoreWriter, loaded: Loaded, peers: Peers) -> None:
        self.error = ""
        """Why the store cannot be written just now."""
        self._store = store
        self._peers = peers
        self._thread = ThreadPoolExecutor(1, "store")
        self._runs: dict[str, RunWriter] = {}
        self._waiting = _Waiting()
        self._writing: _Waiting | None = None
        self._committing = asyncio.Lock()
        self._due = asyncio.Event()
        self.configure(loaded)

    def configure(self, loaded: Loaded) -> None:
        self._config = loaded.config
        self._waiting.configs[loaded.hash] = loaded.text
        self.hurry()

    def hurry(self) -> None:
        self._due.set()

    async def begin_upload(self, subject: wire.Subject) -> Upload:
        max_bytes = self._config.store.max_bytes
        upload = Upload(subject, self._store.staging, max_bytes)
        # The quota removes whole commits, so one must stay a small part of it.
        while (held := self._waiting.tensor_bytes) and held + upload.size > max_bytes // 4:
            await self._commit_or_pause()
        return upload

    async def accept(self, peer: Peer, batch: wire.Batch, upload: Upload | None) -> None:
        """Takes over the upload's file if it returns."""
        run, rank = batch.identity.run, batch.identity.rank
        if not 0 < len(run) <= 8 * MAX_NAME_CHARS:
            raise BadMessage("a batch must name its run")
        if upload is not None:
            upload.check_belongs_to(batch)
        elif any(table.name == "dumps" for table in batch.tables):
            raise BadMessage("a dump's row must follow its chunks")
        while self._waiting.row_bytes > MAX_WAITING_BYTES:
            await self._commit_or_pause()
        while (run, rank) not in peer.attempts:
            attempt = await self._try(lambda: self._writer(run).attempts([(peer.hello.stream, rank)])[peer.hello.stream, rank])
            if attempt is None:
                await asyncio.sleep(RETRY_SECONDS)
            else:
                peer.attempts[run, rank] = attempt
        if batch.sequence > peer.received:
            self._add(peer, batch, upload)
        elif upload is not None:
            upload.discard()

    async def commit(self) -> bool:
        """Stores all that has arrived. False if the store failed; nothing is lost by that."""
        # Shielded: a caller that hangs up must not release the lock while the thread still writes.
        return await asyncio.shield(self._commit())

    async def keep_committing(self) -> None:
        while True:
            # A young run is being looked at; a long one should not make too many files.
            ages = [time.monotonic() - peer.since for peer in self._peers if peer.connections]
            with suppress(TimeoutError):
                async with asyncio.timeout(min(max(min(ages, default=0) / 60, 1), 15)):
                    await self._due.wait()
            self._due.clear()
            await self._commit_or_pause()

    def close(self) -> None:
        self._thread.shutdown()
        self._store.staging.clear()

    def _add(self, peer: Peer, batch: wire.Batch, upload: Upload | None) -> None:
        run, rank, stream = batch.identity.run, batch.identity.rank, peer.hello.stream
        constants = {"run": run, "attempt": peer.attempts[run, rank], "rank": rank}
        constants |= {"host": peer.hello.host, "id": f"{stream[:16]}-{batch.sequence}"}
        tables, waiting = decode_batch(batch, constants), self._waiting
        if upload is not None and upload.failure:
            message = f"a dump of {upload.subject.site} was dropped: {upload.failure}"
            log.warning("%s: %s", peer, message)
            tables = {"events": dropped_event(tables["dumps"], "dumps", 1, message)}
        delivery = Delivery(stream, batch.sequence, tables, upload.path if upload else None)
        waiting.deliveries.setdefault(run, []).append(delivery)
        waiting.peers[peer] = peer.received = batch.sequence
        waiting.row_bytes += sum(table.get_total_buffer_size() + 8192 for table in tables.values())
        waiting.tensor_bytes += upload.size if upload and upload.path else 0
        peer.unstored_rows += sum(map(len, tables.values()))
        # The adapter keeps what we have not acknowledged, and must not run out of room for it.
        crowded = peer.unstored_rows * ROW_BYTES > self._config.queue.rows // 4
        if upload is not None or crowded or waiting.row_bytes > COMMIT_BYTES:
            self.hurry()

    async def _commit(self) -> bool:
        async with self._committing:
            if not await self._write():  # what an earlier try has left
                return False
            self._writing, self._waiting = self._waiting, _Waiting()
            for peer in self._writing.peers:
                peer.unstored_rows = 0
            return await self._write()

    async def _write(self) -> bool:
        work = self._writing
        if work is not None and (work.deliveries or work.configs):
            live = {run for peer in self._peers if peer.connections for run, _ in peer.attempts}
            live.update(self._waiting.deliveries)
            if not await self._try(partial(self._write_blocking, work)):
                return False
            for peer, sequence in work.peers.items():
                peer.durable = sequence
                peer.wake()
            self._forget_finished_runs(live)
        self._writing = None
        return True

    def _write_blocking(self, work: _Waiting) -> bool:
        for config_hash in list(work.configs):
            self._store.keep_config(config_hash, work.configs[config_hash])
            del work.configs[config_hash]
        for run in list(work.deliveries):
            self._writer(run).store(work.deliveries[run], self._config.store.max_bytes)
            for delivery in work.deliveries.pop(run):
                if delivery.tensor:
                    delivery.tensor.unlink()
        return True

    def _forget_finished_runs(self, live: set[str]) -> None:
        """Keeps the latest few, one of which may have been opened a moment ago."""
        for run in list(self._runs)[:-64]:
            if run not in live:
                del self._runs[run]

    def _writer(self, run: str) -> RunWriter:
        if run not in self._runs:
            self._runs[run] = RunWriter(self._store, run)
        return self._runs[run]

    async def _commit_or_pause(self) -> None:
        if not await self.commit():
            await asyncio.sleep(RETRY_SECONDS)

    async def _try(self, work: Callable[[], T]) -> T | None:
        """Runs `work` on the store's thread. None if it failed."""
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except Exception as error:  # noqa: BLE001  (each file system has errors of its own)
            if not self.error:
                log.error("cannot write the store, and will keep trying: %s", error)
            self.error = f"cannot write the store: {error}"
            return None
        if self.error:
            log.warning("the store can be written again")
        self.error = ""
        return result

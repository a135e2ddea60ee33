"""Keeps this agent's status in the store, where `status --all` and `gc` find it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from debug_agent.agent.daemon.blocking import in_background
from debug_agent.agent.store import roster
from debug_agent.agent.store.writer import StoreWriter
from debug_agent.protos import wire_pb2 as wire

BEATS = 5
"""Heartbeats per `[cluster] dead_after` period."""
LEAVING_SECONDS = 2.0


class Heartbeat:
    def __init__(self, store: StoreWriter, status: Callable[[], wire.Status]) -> None:
        self.problem = ""
        self._store = store
        self._status = status
        self._writing: asyncio.Future[None] | None = None

    async def keep_beating(self) -> None:
        while True:
            status = self._status()
            path, data = roster.entry(status)
            put = partial(self._store.staging.put, path, data, durably=False)
            self._writing = in_background(put)
            try:
                await asyncio.shield(self._writing)
                self.problem = ""
            except OSError as error:
                self.problem = f"other nodes will take this one for dead: {error}"
            await asyncio.sleep(max(status.dead_after / BEATS, 0.1))

    async def leave(self) -> None:
        """Removes the status file, so that a clean stop is not reported as a dead agent."""
        with suppress(OSError):
            async with asyncio.timeout(LEAVING_SECONDS):
                if self._writing is not None:
                    await self._writing
                path = roster.path_of(self._store.node)
                await in_background(partial(self._store.files.remove, path))

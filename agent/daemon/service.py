"""The gRPC service: plans go down, records come up, and commands ask how things stand."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc

from debug_agent.agent.daemon.decode import BadMessage
from debug_agent.agent.daemon.ingest import Ingest
from debug_agent.agent.daemon.peers import Peer, Peers
from debug_agent.agent.daemon.reload import Reloader
from debug_agent.agent.daemon.upload import Upload
from debug_agent.protos import wire_pb2 as wire

log = logging.getLogger("debug_agent")

COMMIT_SECONDS = 20.0
"""How long a command or a shutdown waits for the store."""


class Service:
    def __init__(
        self, about: wire.Status, reloader: Reloader, ingest: Ingest, peers: Peers
    ) -> None:
        self.stop_wanted = asyncio.Event()
        self.stopped = asyncio.Event()
        self._about = about
        self._reloader = reloader
        self._ingest = ingest
        self._peers = peers
        self._receivers: set[asyncio.Task[None]] = set()

    async def Attach(self, requests: AsyncIterator[wire.Up], context: Any) -> None:
        try:
            first = await anext(requests, wire.Up())
            with self._peers.connection(first.hello) as (peer, woken):
                await self._converse(peer, woken, requests, context)
        except BadMessage as error:
            log.warning("refused a client: %s", error)
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def GetStatus(self, request: wire.StatusRequest, _context: Any) -> wire.Status:
        if request.commit:
            await self.commit()
        return self.status()

    async def Stop(self, _request: wire.StopRequest, _context: Any) -> wire.Status:
        self.stop_wanted.set()
        await self.stopped.wait()
        return self.status()

    def status(self) -> wire.Status:
        status = wire.Status(
            config_hash=self._reloader.loaded.hash,
            config_error=self._reloader.error.encode(errors="backslashreplace").decode(),
            store_error=self._ingest.error.encode(errors="backslashreplace").decode(),
            processes=[peer.status() for peer in self._peers if peer.report.HasField("identity")],
        )
        status.MergeFrom(self._about)
        return status

    def config_changed(self) -> None:
        self._ingest.configure(self._reloader.loaded)
        for peer in self._peers:
            peer.wake()

    async def commit(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(COMMIT_SECONDS):
                return await self._ingest.commit()
        return False

    async def drain(self) -> bool:
        """Ends every stream, having stored and acknowledged what it brought."""
        if self._receivers:  # a process that has just ended may have left records in its socket
            await asyncio.wait(self._receivers, timeout=0.25)
        for receiver in self._receivers:
            receiver.cancel()
        return await self.commit()

    async def _converse(
        self, peer: Peer, woken: asyncio.Event, requests: AsyncIterator[wire.Up], context: Any
    ) -> None:
        receiver = asyncio.create_task(self._receive(peer, requests))
        self._receivers.add(receiver)
        receiver.add_done_callback(self._receivers.discard)
        receiver.add_done_callback(lambda _: woken.set())
        plan, acknowledged = None, 0
        try:
            while True:
                woken.clear()
                if ended := receiver.done():
                    await self.commit()
                if plan is not self._reloader.plan:
                    await context.write(wire.Down(plan=(plan := self._reloader.plan)))
                if acknowledged != peer.durable:
                    await context.write(wire.Down(acknowledged=(acknowledged := peer.durable)))
                if ended:
                    break
                await woken.wait()
            if not receiver.cancelled():
                receiver.result()
        finally:
            receiver.cancel()
            self._ingest.hurry()

    async def _receive(self, peer: Peer, requests: AsyncIterator[wire.Up]) -> None:
        upload: Upload | None = None
        try:
            async for message in requests:
                match message.WhichOneof("body"):
                    case "report":
                        peer.update(message.report)
                    case "chunk":
                        upload = upload or await self._ingest.begin_upload(message.chunk.subject)
                        await asyncio.to_thread(upload.write, message.chunk)
                    case "batch":
                        await self._ingest.accept(peer, message.batch, upload)
                        upload = None
                    case "commit":
                        self._ingest.hurry()
        finally:
            if upload is not None:
                upload.discard()

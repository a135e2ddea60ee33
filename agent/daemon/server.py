"""Starts and stops the agent."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from debug_agent.agent.config.loader import Loaded
from debug_agent.agent.daemon.ingest import Ingest
from debug_agent.agent.daemon.listener import claim, taken
from debug_agent.agent.daemon.peers import Peers
from debug_agent.agent.daemon.reload import Reloader
from debug_agent.agent.daemon.service import Service
from debug_agent.agent.store.layout import slug
from debug_agent.agent.store.writer import StoreWriter
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.address import MESSAGE_OPTIONS, Address
from debug_agent.protos.runs import digest
from debug_agent.protos.wire_pb2_grpc import add_AgentServicer_to_server

log = logging.getLogger("debug_agent")

SERVICE_NAME = wire.DESCRIPTOR.services_by_name["Agent"].full_name


async def serve(
    loaded: Loaded, address: Address, ready: Callable[[Service], None], run: str = ""
) -> wire.Status:
    """Runs until the service's `stop_wanted` is set. The result's `store_error` tells of a loss."""
    with ExitStack() as claimed:
        claimed.enter_context(claim(address))
        server = _bind(address)
        # A restarted agent has the same name, and so takes over its own ledgers.
        host = socket.gethostname()
        node = f"{slug(host).rpartition('-')[0][:24]}-{digest(host + address.text)}"
        reloader, peers = Reloader(loaded), Peers()
        ingest = Ingest(StoreWriter(loaded.store_url, node), loaded, peers)
        service = Service(_about(loaded, address, run), reloader, ingest, peers)
        add_AgentServicer_to_server(service, server)  # type: ignore[arg-type]
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        await checks.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        await server.start()

        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(reloader.follow(service.config_changed)),
                group.create_task(ingest.keep_committing()),
            ]
            log.info(
                "listening at %s; config %s; store %s", address.text, loaded.hash, loaded.store_url
            )
            ready(service)
            await service.stop_wanted.wait()
            for task in tasks:
                task.cancel()

        await checks.enter_graceful_shutdown()
        if await service.drain():
            ingest.close()
        else:
            ingest.error = ingest.error or "the store did not answer in time"
        # `stop` returns with the address free, so that a `start` can follow at once.
        closing = asyncio.create_task(server.stop(grace=2))
        await asyncio.sleep(0)
    service.stopped.set()
    await closing
    return service.status()


def _bind(address: Address) -> grpc.aio.Server:
    server = grpc.aio.server(options=[*MESSAGE_OPTIONS, ("grpc.so_reuseport", 0)])
    try:
        server.add_insecure_port(address.target)
    except RuntimeError:
        raise taken(address) from None
    if address.socket is not None:
        address.socket.chmod(0o600)
    return server


def _about(loaded: Loaded, address: Address, run: str) -> wire.Status:
    return wire.Status(
        version=version("ml-debug-agent"),
        host=socket.gethostname(),
        pid=os.getpid(),
        address=address.text,
        config_path=str(loaded.path),
        store=loaded.store_url,
        run=run,
    )

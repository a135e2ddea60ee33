"""What the agent knows of each process that has attached."""

import asyncio
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from debug_agent.agent.daemon.decode import BadMessage
from debug_agent.protos import wire_pb2 as wire

log = logging.getLogger("debug_agent")

MAX_DEPARTED = 256


class Peer:
    def __init__(self, hello: wire.Hello) -> None:
        self.hello = hello
        self.report = wire.Report()
        self.since = time.monotonic()
        self.received = 0
        self.durable = 0
        """The last batch that has arrived, and the last that is stored."""
        self.unstored_rows = 0
        self.attempts: dict[tuple[str, int], int] = {}
        self.connections: set[asyncio.Event] = set()
        """One for each open stream; an old one may linger after a reconnect."""
        self._logged: set[str] = set()

    def __str__(self) -> str:
        identity = self.report.identity
        return f"run {identity.run!r} rank {identity.rank} (pid {self.hello.pid})"

    def wake(self) -> None:
        """There is something to send."""
        for connection in self.connections:
            connection.set()

    def update(self, report: wire.Report) -> None:
        before, self.report = self.report, report
        if report.identity != before.identity:
            log.info("%s attached", self)
        if report.plan != before.plan and report.plan:
            log.info("%s applied config %s at step %d", self, report.plan, report.plan_step)
        warnings = set(report.problems) | {
            f"probe {probe.name!r}: {probe.note}"
            for probe in report.probes
            if probe.dropped or probe.note.startswith("matched nothing")
        }
        if report.rejected_plan:
            warnings.add(f"rejected config {report.rejected_plan}: {report.rejected_because}")
        for warning in sorted(warnings - self._logged):
            log.warning("%s: %s", self, warning)
        self._logged = warnings

    def status(self) -> wire.Process:
        identity = self.report.identity
        return wire.Process(
            hello=self.hello,
            report=self.report,
            connected=bool(self.connections),
            attempt=self.attempts.get((identity.run, identity.rank), 0),
        )


class Peers:
    def __init__(self) -> None:
        self._peers: dict[str, Peer] = {}

    def __iter__(self) -> Iterator[Peer]:
        return iter(list(self._peers.values()))

    @contextmanager
    def connection(self, hello: wire.Hello) -> Iterator[tuple[Peer, asyncio.Event]]:
        if not re.fullmatch("[0-9a-f]{32}", hello.stream) or len(hello.host) > 255:
            raise BadMessage("a stream must open with a Hello that has 32 hexadecimal digits")
        peer, woken = self._peers.setdefault(hello.stream, Peer(hello)), asyncio.Event()
        peer.connections.add(woken)
        try:
            yield peer, woken
        finally:
            peer.connections.remove(woken)
            log.info("%s left", peer)
            departed = [p for p in self if not p.connections and p.durable == p.received]
            for old in departed[:-MAX_DEPARTED]:
                del self._peers[old.hello.stream]

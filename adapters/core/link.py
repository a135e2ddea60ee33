"""The stream to the agent, kept up by a background thread while the process is attached."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from debug_agent.adapters.core.guard import Guard
from debug_agent.adapters.core.outbox import Outbox
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.address import Address, AddressError

SEND_SECONDS = 0.2
RETRY_SECONDS = 0.25
FIRST_PLAN_SECONDS = 5.0
"""How long attaching waits for an agent that listens but does not answer."""


class Link:
    def __init__(
        self,
        address: Address,
        outbox: Outbox,
        guard: Guard,
        on_plan: Callable[[wire.Plan], None],
        report: Callable[[], wire.Report],
    ) -> None:
        self.address = address
        self.connected = False
        self.ever_connected = False
        self._outbox = outbox
        self._guard = guard
        self._on_plan = on_plan
        self._report = report
        self._hello = wire.Hello(
            stream=os.urandom(16).hex(),
            host=socket.gethostname(),
            pid=os.getpid(),
            started=time.time(),
        )
        self._changed = threading.Condition()
        self._failures = 0
        self._progress = 0
        self._commits_wanted = 0
        self._commits_sent = 0
        self._retry_now = threading.Event()
        self._closing = False
        self._call: Any = None
        self._thread = threading.Thread(target=self._run, name="debug-agent link", daemon=True)

    def start(self) -> bool:
        """Returns whether a plan has arrived; at once when nothing listens at the address."""
        _start_grpc_quietly(self.address)
        self._thread.start()
        with self._changed:
            self._changed.wait_for(lambda: self.connected or self._failures, FIRST_PLAN_SECONDS)
        return self.connected

    def flush(self, patience: float) -> bool:
        """Waits until all records are durable, unless the agent is gone or makes no progress."""
        last = self._outbox.seal(held_too=True)
        with self._changed:
            self._commits_wanted += 1
            commit, failures = self._commits_wanted, self._failures
            self._outbox.urgent.set()
            progress, deadline = self._progress, time.monotonic() + patience
            while self._outbox.acknowledged < last or self._commits_sent < commit:
                if self._progress != progress:
                    progress, deadline = self._progress, time.monotonic() + patience
                # The first failure may be that of an attempt which began before this call.
                if self._failures >= failures + 2 or time.monotonic() >= deadline:
                    break
                self._retry_now.set()
                self._changed.wait(SEND_SECONDS)
        return self._outbox.acknowledged >= last

    def close(self) -> None:
        self._closing = True
        self._retry_now.set()
        self._outbox.urgent.set()
        # A healthy stream ends by itself once the last report is through.
        self._thread.join(0.5 if self.connected else 0)
        if self._call is not None:
            self._call.cancel()
        self._thread.join(1)

    def _run(self) -> None:
        import grpc

        while not self._closing:
            self._retry_now.clear()
            with self._guard:
                try:
                    if self.address.socket is None or os.path.exists(self.address.socket):  # noqa: PTH110
                        self._converse()
                except AddressError as error:
                    self._guard.report(str(error))
                except grpc.RpcError as error:
                    if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                        self._guard.report(f"the agent refused our records: {error.details()}")
                    elif refusal := self.address.refusal(error):
                        self._guard.report(refusal)
            with self._changed:
                self.connected = False
                self._failures += 1
                self._changed.notify_all()
            self._retry_now.wait(RETRY_SECONDS)

    def _converse(self) -> None:
        from debug_agent.protos.wire_pb2_grpc import AgentStub

        over, metadata = threading.Event(), self.address.metadata()
        with self.address.channel() as channel:
            self._call = AgentStub(channel).Attach(self._messages(over), metadata=metadata)
            try:
                for message in self._call:
                    if message.HasField("plan"):
                        self._on_plan(message.plan)
                        self._hello.plan = message.plan.hash
                    before = self._outbox.acknowledged
                    self._outbox.acknowledge(message.acknowledged)
                    with self._changed:
                        self.connected = self.ever_connected = True
                        self._progress += self._outbox.acknowledged > before
                        self._changed.notify_all()
            finally:
                over.set()

    def _messages(self, over: threading.Event) -> Iterator[wire.Up]:
        """Runs on gRPC's sending thread, which blocks here when the agent stops reading."""
        yield wire.Up(hello=self._hello)
        sent, committed, reported = 0, 0, None
        while not over.is_set():
            self._outbox.urgent.clear()
            closing, wanted, report = self._closing, self._commits_wanted, reported
            with self._guard:
                self._outbox.seal()
                report = self._report()
            if report != reported:
                yield wire.Up(report=(reported := report))
            if closing:
                return
            while self.connected and (parcel := self._outbox.after(sent)) is not None:
                for message in parcel.messages():
                    yield message
                    self._progress += 1
                sent = parcel.sequence
            parcel = None  # or it would keep a dump in memory after its acknowledgement
            if self.connected and wanted != committed:
                yield wire.Up(commit=wire.Commit())
                with self._changed:
                    committed = self._commits_sent = wanted
                    self._changed.notify_all()
            self._outbox.urgent.wait(SEND_SECONDS if self.connected else SEND_SECONDS / 10)


def _start_grpc_quietly(address: Address) -> None:
    """By default gRPC logs a line at every fork, that is, for every DataLoader worker."""
    chosen = "GRPC_VERBOSITY" in os.environ
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        import grpc

        grpc.insecure_channel(address.target).close()  # reads the setting; does not connect
    finally:
        if not chosen:
            del os.environ["GRPC_VERBOSITY"]

"""The client's side of one streaming gRPC call, on an HTTP/2 connection of its own.

The training process does not use grpcio, because that library has one state for the whole process,
and no setting of it leaves `fork` alone. With its fork support, it starts threads in every child,
which abort the child if it closes its descriptors. Without, a child that uses gRPC itself hangs.
"""

import struct
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

from debug_agent.adapters.core.transport.connection import Connection
from debug_agent.protos.address import Address
from debug_agent.protos.tables import MAX_MESSAGE_BYTES

INVALID_ARGUMENT, UNAUTHENTICATED = "3", "16"
"""Values of `Call.status`."""

_STREAM = 1
_MESSAGE_PREFIX = struct.Struct(">?I")
"""Whether the message is compressed, which we never ask for, and its length."""


class Call:
    """One thread sends while another receives. Both get an `OSError` if the connection breaks."""

    def __init__(self, address: Address, method: str) -> None:
        self.status = self.details = ""
        """gRPC's code and message, once the agent has ended the call."""
        self._connection = Connection(address)
        self._headers = [
            (":method", "POST"),
            (":scheme", "https" if self._connection.is_encrypted else "http"),
            (":path", method),
            (":authority", "localhost" if address.socket else address.text),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            *address.metadata(),
        ]
        # gRPC leaves spaces at the end of `grpc-message`, which HTTP/2 forbids.
        self._http = H2Connection(H2Configuration(validate_inbound_headers=False))
        self._state = threading.Condition()
        """Guards `_http`, and wakes a sender when the agent makes room."""
        self._outgoing: deque[bytes] = deque()
        self._writing = threading.Lock()
        self._closed = False

    def start(self) -> None:
        self._connection.open()
        self._http.initiate_connection()
        self._http.send_headers(_STREAM, self._headers)
        self._write()

    def send(self, message: bytes) -> None:
        """Blocks while the agent is not reading."""
        left = memoryview(_MESSAGE_PREFIX.pack(False, len(message)) + message)
        while left:
            with self._state:
                size = self._state.wait_for(self._room)
                self._send_data(left[:size])
            self._write()
            left = left[size:]

    def finish_sending(self) -> None:
        with self._state:
            self._send_data(b"", end_stream=True)
        self._write()

    def receive(self) -> Iterator[bytes]:
        """The agent's messages, until it ends the call."""
        pending, start = bytearray(), _MESSAGE_PREFIX.size
        for data in self._data():
            pending += data
            while len(pending) >= start:
                compressed, length = _MESSAGE_PREFIX.unpack_from(pending)
                if compressed or length > MAX_MESSAGE_BYTES:
                    raise ConnectionError("the answer is not an agent's")
                if len(pending) < start + length:
                    break
                yield bytes(pending[start : start + length])
                del pending[: start + length]

    def cancel(self) -> None:
        """Makes `receive` fail. It takes no lock, so a signal handler can call it."""
        self._connection.interrupt()

    def close(self) -> None:
        with self._state:
            self._closed = True
            self._state.notify_all()
        self._connection.close()

    def _room(self) -> int:
        with suppress(H2Error):
            if not self._closed:
                window = self._http.local_flow_control_window(_STREAM)
                return max(min(window, self._http.max_outbound_frame_size), 0)
        raise ConnectionError("the call has ended")

    def _send_data(self, data: bytes | memoryview, end_stream: bool = False) -> None:
        try:
            self._http.send_data(_STREAM, data, end_stream)
        except H2Error as error:
            raise ConnectionError("the call has ended") from error

    def _write(self) -> None:
        """Writes h2's pending bytes in order. If there are none, it does not wait for the lock."""
        with self._state:
            if not (data := self._http.data_to_send()):
                return
            self._outgoing.append(data)
        with self._writing:
            while self._outgoing:
                self._connection.write(self._outgoing.popleft())

    def _data(self) -> Iterator[bytes]:
        while True:
            for event in self._next_events():
                if isinstance(event, events.DataReceived):
                    yield event.data
                elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
                    headers = dict(event.headers)
                    self.status = headers.get(b"grpc-status", b"").decode(errors="replace")
                    self.details = unquote(headers.get(b"grpc-message", b""))
                elif isinstance(
                    event, events.StreamEnded | events.StreamReset | events.ConnectionTerminated
                ):
                    return

    def _next_events(self) -> list[events.Event]:
        data = self._connection.read()
        with self._state:
            try:
                found = self._http.receive_data(data)
                for event in found:
                    if isinstance(event, events.DataReceived):
                        self._http.acknowledge_received_data(event.flow_controlled_length, _STREAM)
            except H2Error as error:
                raise ConnectionError("the answer is not an agent's") from error
            self._state.notify_all()
        with suppress(OSError):  # what the agent sent before it left can still be read
            self._write()
        return found

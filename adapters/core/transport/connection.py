"""A socket to the agent, with TLS if the address needs it. One thread reads; any may write."""

import os
import socket
import ssl
import threading
from contextlib import suppress

from debug_agent.adapters.core.base.guard import is_from_signal_handler
from debug_agent.protos.address import Address

CONNECT_SECONDS = 20
READ_BYTES = 1 << 16

_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 80_000}
"""These detect a dead machine, which never closes its connections."""

_open: set[socket.socket] = set()


class Connection:
    """Raises `OSError` when the agent is out of reach, and `ssl.SSLError` if TLS fails."""

    def __init__(self, address: Address) -> None:
        self.is_encrypted = address.uses_tls()
        self._address = address
        self._socket: socket.socket | None = None
        self._writing = threading.Lock()
        # An `SSLSocket` must not be read and written at once, so TLS works on these two buffers.
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ciphering = threading.Lock()

    def open(self) -> None:
        if self._address.socket is not None:
            self._connect(socket.AF_UNIX, os.fsencode(self._address.socket))
        else:
            self._connect_over_tcp()
        if self.is_encrypted:
            self._handshake()
        self._connected().settimeout(None)

    def write(self, data: bytes) -> None:
        with self._writing:
            if self._tls is not None:
                with self._ciphering:
                    if data:
                        self._tls.write(data)
                    data = self._outgoing.read()
            # The program may have given SIGPIPE its default action, which ends the process.
            self._connected().sendall(data, socket.MSG_NOSIGNAL)

    def read(self) -> bytes:
        """Whatever has arrived. With TLS, that may be nothing yet."""
        return self._receive() if self._tls is None else self._decrypt(self._tls)

    def interrupt(self) -> None:
        """Wakes the threads that are reading or writing. It takes no lock."""
        if self._socket is not None:
            try:
                self._socket.shutdown(socket.SHUT_RDWR)
            except OSError as error:
                if is_from_signal_handler(error):
                    raise

    def close(self) -> None:
        self.interrupt()
        with self._writing:
            if self._socket is not None:
                self._socket.close()
                _open.discard(self._socket)

    def _connected(self) -> socket.socket:
        assert self._socket is not None
        return self._socket

    def _connect(self, family: int, target: bytes | tuple[object, ...]) -> None:
        self.close()
        self._socket = socket.socket(family)
        _open.add(self._socket)
        self._socket.settimeout(CONNECT_SECONDS)
        self._socket.connect(target)

    def _connect_over_tcp(self) -> None:
        host, port = self._address.endpoint
        *first, last = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
        for family, _, _, _, target in first:
            with suppress(OSError):
                self._connect(family, target)
                break
        else:
            self._connect(last[0], last[4])
        connected = self._connected()
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            with suppress(AttributeError, OSError):  # not every system has them all
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def _handshake(self) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["h2"])
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the authority need not be a root
        if (authority := self._address.authority()) is None:
            context.load_default_certs()
        else:
            context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        name = self._address.certified_name.encode()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=name)
        while True:
            with suppress(ssl.SSLWantReadError):
                return self._tls.do_handshake()
            self.write(b"")
            try:
                self._incoming.write(self._receive())
            except ConnectionError as error:
                raise ssl.SSLError(f"the handshake was cut off: {error}") from None

    def _decrypt(self, tls: ssl.SSLObject) -> bytes:
        """Empty if more had to be received first."""
        with self._ciphering, suppress(ssl.SSLWantReadError):
            if not (data := tls.read(READ_BYTES)):
                raise ConnectionError("the agent ended the TLS session")
            return data
        data = self._receive()
        with self._ciphering:
            self._incoming.write(data)
        return b""

    def _receive(self) -> bytes:
        if not (data := self._connected().recv(READ_BYTES)):
            raise ConnectionError("the agent closed the connection")
        return data


def _close_in_child() -> None:
    """A child's copy would keep the connection open after the rank has died. Closing it later
    would be too late: by then the child may have given the descriptor's number to another file."""
    while _open:
        with suppress(OSError):
            _open.pop().close()


os.register_at_fork(after_in_child=_close_in_child)

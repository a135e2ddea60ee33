"""Where the agent listens, and how to open a channel to it."""

import hashlib
import ipaddress
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from debug_agent.protos.tables import MAX_MESSAGE_BYTES

if TYPE_CHECKING:
    import grpc

ADDRESS_VARIABLE = "DEBUG_AGENT_ADDRESS"
MAX_SOCKET_BYTES = 103  # sun_path, on the system where it is shortest

MESSAGE_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)


class AddressError(ValueError):
    """An address that cannot be used; the message says what to do."""


@dataclass(frozen=True)
class Address:
    text: str
    socket: Path | None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix:") and text != "unix:":
            path = Path(text.removeprefix("unix:").removeprefix("//")).expanduser().absolute()
            if len(os.fsencode(path)) > MAX_SOCKET_BYTES:
                raise AddressError(
                    f"the socket path {path} is longer than the system's limit of "
                    f"{MAX_SOCKET_BYTES} bytes; set {ADDRESS_VARIABLE} to a shorter one"
                )
            return cls(f"unix:{path}", path)
        host, _, port = text.rpartition(":")
        if not (host and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
            raise AddressError(
                f"{text!r} is not an address; set {ADDRESS_VARIABLE} to unix:PATH or HOST:PORT"
            )
        if not _is_loopback(host):
            raise AddressError(
                f"{text} is not on this machine's loopback interface, and the connection is not "
                "encrypted; use unix:PATH or 127.0.0.1:PORT"
            )
        return cls(text, None)

    @classmethod
    def from_environment(cls) -> "Address":
        return cls.parse(
            os.environ.get(ADDRESS_VARIABLE) or f"unix:{socket_directory()}/agent.sock"
        )

    @property
    def target(self) -> str:
        """gRPC reads a target as a URI, in which `?`, `#` and `%` mean something."""
        return f"unix:{quote(os.fsencode(self.socket))}" if self.socket else self.text

    def check_private(self) -> None:
        """Refuses a default directory that another user made first, or can write to."""
        if self.socket is None or self.socket.parent != socket_directory():
            return
        try:
            found = self.socket.parent.lstat()
        except FileNotFoundError:
            return
        if found.st_uid != os.getuid() or found.st_mode & 0o077 or not stat.S_ISDIR(found.st_mode):
            raise AddressError(
                f"{self.socket.parent} is not a directory private to you; remove it, or set "
                f"{ADDRESS_VARIABLE} to a socket elsewhere"
            )

    def channel(self) -> "grpc.Channel":
        import grpc

        self.check_private()
        # Without a pool of its own, a new channel inherits the back-off of the last failed one.
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.insecure_channel(self.target, options=[*MESSAGE_OPTIONS, *options])


def socket_directory() -> Path:
    """This user's directory for sockets: under TMPDIR, unless a socket's path would not fit."""
    temporary = Path(os.environ.get("TMPDIR") or "/tmp").absolute()
    name = f"debug-agent-{os.getuid()}"
    if len(os.fsencode(temporary / name)) <= MAX_SOCKET_BYTES - 24:
        return temporary / name
    return Path("/tmp", f"{name}-{hashlib.sha256(os.fsencode(temporary)).hexdigest()[:8]}")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"

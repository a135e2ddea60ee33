"""Claims the address, so that two agents never share one."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from debug_agent.agent.errors import AgentError
from debug_agent.protos.address import ADDRESS_VARIABLE, Address


def taken(address: Address) -> AgentError:
    return AgentError(
        f"an agent or another program is already listening at {address.text}; stop it with "
        f"`debug-agent stop`, or set {ADDRESS_VARIABLE} to another address"
    )


@contextmanager
def claim(address: Address) -> Iterator[None]:
    """Holds a lock file next to the socket. The OS releases the lock however the process ends."""
    if (path := address.socket) is None:
        yield  # for TCP, binding the port detects a conflict
        return
    lock = path.with_name(path.name + ".lock")
    with ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            address.check_private()
            descriptor = os.open(lock, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # An agent that was just leaving may have removed the file that we have locked.
            if not (lock.exists() and os.path.samestat(os.fstat(descriptor), lock.stat())):
                raise taken(address)
            stack.callback(lock.unlink, missing_ok=True)
            _remove_stale(address, path)
        except BlockingIOError:
            raise taken(address) from None
        except OSError as error:
            raise AgentError(
                f"cannot listen at {address.text}: {error}; set {ADDRESS_VARIABLE} to another"
            ) from None
        stack.callback(path.unlink, missing_ok=True)
        yield


def _remove_stale(address: Address, path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_socket():
        raise AgentError(f"{path} exists and is not a socket; set {ADDRESS_VARIABLE} to another")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
    raise taken(address)

"""The agent that `attach` starts if none is running. It ends when its last process has left."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from debug_agent.agent.errors import AgentError
from debug_agent.protos.address import Address, AddressError

CHECK_SECONDS = 0.5


def start_agent(config: Path | str, address: Address, run: str, patience: float) -> None:
    """Returns once the agent listens. It exits if no process attaches within `patience` seconds."""
    arguments = config, address.text, run, str(patience)
    with tempfile.TemporaryFile() as log:
        agent = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
        assert agent.stdout is not None
        with agent.stdout:
            if not agent.stdout.readline():
                agent.wait()
                log.seek(0)
                reason = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise AgentError(f"the agent did not start: {reason}")


async def _serve(config: str, address: str, run: str, patience: str) -> None:
    from debug_agent.agent.config.loader import load
    from debug_agent.agent.daemon.server import serve
    from debug_agent.agent.daemon.service import Service

    loop, deadline = asyncio.get_running_loop(), time.monotonic() + float(patience)

    def stop_if_unneeded(service: Service, was_unneeded: bool) -> None:
        """Stops only after two idle checks in a row, since a process may be reconnecting."""
        processes = service.status().processes
        is_awaiting = not processes and time.monotonic() < deadline
        is_unneeded = not (is_awaiting or any(process.connected for process in processes))
        if is_unneeded and was_unneeded:
            service.stop_wanted.set()
        else:
            loop.call_later(CHECK_SECONDS, stop_if_unneeded, service, is_unneeded)

    def ready(service: Service) -> None:
        loop.add_signal_handler(signal.SIGTERM, service.stop_wanted.set)
        stop_if_unneeded(service, was_unneeded=False)
        try:
            os.write(sys.stdout.fileno(), b"ready\n")
        except BrokenPipeError:  # the command was interrupted
            service.stop_wanted.set()

    await serve(load(config), Address.parse(address), ready, run)


if __name__ == "__main__":
    try:
        asyncio.run(_serve(*sys.argv[1:]))
    except (AgentError, AddressError) as error:
        sys.exit(str(error))

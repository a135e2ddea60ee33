"""`debug-agent run`: a private agent in this process, and the user's command as its child."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from debug_agent.agent.config.loader import Loaded
from debug_agent.agent.daemon.exits import child_exit_code
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.address import ADDRESS_VARIABLE, Address, socket_directory
from debug_agent.protos.runs import LAUNCH_VARIABLE, RUN_VARIABLE, new_run_name

if TYPE_CHECKING:
    from collections.abc import Callable

log = logging.getLogger("debug_agent")

PASSED_ON = frozenset(
    {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
)
_AWAITED = PASSED_ON | {signal.SIGCHLD}
_SENT_BY_THE_TERMINAL = 0x80  # SI_KERNEL


class Outcome(NamedTuple):
    code: int
    """The command's exit code."""
    runs: list[str]
    """The names that its processes gave their runs. Empty if the store is incomplete."""


def launch(loaded: Loaded, command: Sequence[str], run: str | None) -> Outcome:
    """Returns once the store is complete, with the signals of `PASSED_ON` still blocked."""
    # Before any thread starts, so that all inherit it and signals wait for `sigtimedwait`.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    environment = dict(os.environ)
    address = private_address()
    environment[ADDRESS_VARIABLE] = address.text
    environment[LAUNCH_VARIABLE] = new_run_name()
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [_startup_directory(), environment.get("PYTHONPATH")])
    )
    if run is not None:
        environment[RUN_VARIABLE] = run
    name = environment.get(RUN_VARIABLE) or environment[LAUNCH_VARIABLE]
    with _private_agent(loaded, address, name) as runs:
        try:
            child = os.posix_spawnp(
                command[0],
                list(command),
                environment,
                setsigmask=mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores
            )
        except (OSError, ValueError) as error:
            log.error("cannot run %r: %s", command[0], getattr(error, "strerror", error))
            return Outcome(127 if isinstance(error, FileNotFoundError) else 126, [])
        code = _wait(child)
    os.waitpid(child, 0)
    return Outcome(code, runs)


def private_address() -> Address:
    """A new socket address, named so that the other commands can find this private agent."""
    return Address.parse(f"unix:{socket_directory()}/run-{os.urandom(4).hex()}.sock")


def _startup_directory() -> str:
    """Locates the adapters' startup directory without importing them, which the agent never
    does."""
    spec = find_spec("debug_agent.adapters")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("debug_agent.adapters is missing; reinstall ml-debug-agent")
    return str(Path(spec.origin).with_name("startup"))


def _wait(child: int) -> int:
    """Does not reap the child, so that the agent can ask for its exit status too."""
    # A thread that an import started, like OpenBLAS's, may take SIGCHLD, hence the timeout.
    while (code := child_exit_code(child)) is None:
        received = signal.sigtimedwait(_AWAITED, 1)
        if received is None or received.si_signo == signal.SIGCHLD:
            continue
        if received.si_code != _SENT_BY_THE_TERMINAL or received.si_signo == signal.SIGHUP:
            os.kill(child, received.si_signo)  # Ctrl-C has reached the child already
    return code if code >= 0 else 128 - code


@contextmanager
def _private_agent(loaded: Loaded, address: Address, run: str) -> Iterator[list[str]]:
    """Runs the agent on a thread, so that its failure cannot affect the command or exit code.

    The list is filled with the names of the runs when the agent has stopped.
    """
    from debug_agent.agent.daemon.server import serve
    from debug_agent.agent.daemon.service import Service

    started: Future[Callable[[], object]] = Future()
    runs: list[str] = []

    def ready(service: Service) -> None:
        loop = asyncio.get_running_loop()
        started.set_result(partial(loop.call_soon_threadsafe, service.stop_wanted.set))

    def main() -> None:
        try:
            runs.extend(_say_where(asyncio.run(serve(loaded, address, ready, run))))
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(target=main, name="agent", daemon=True)
    thread.start()
    stop = started.result()
    try:
        yield runs
    finally:
        if thread.is_alive():
            stop()
        thread.join()


def _say_where(status: wire.Status) -> list[str]:
    runs = sorted({process.report.identity.run for process in status.processes})
    if status.store_error:
        log.error("the store is incomplete: %s", status.store_error)
    elif runs:
        log.warning("stored run %s in %s", ", ".join(runs), status.store)
    else:
        log.warning("nothing was stored: no Python process of the command ran a model")
    return [] if status.store_error else runs

"""Runs a function in a forked child, so that nothing that it does can reach the program.

The child has its own copy of all memory. It can write to no file or socket through Python, and
runs none of the program's fork or signal handlers.
"""

import builtins
import gc
import io
import os
import pickle
import posix
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from debug_agent.adapters import sdk

T = TypeVar("T")

MIN_SECONDS, MAX_SECONDS, STEPS = 30, 180, 200
"""The child gets as long as `STEPS` usual steps take, within these bounds. It has one thread."""
_REACHES_OUTSIDE = (
    *("socket.", "subprocess.", "shutil.", "sqlite3.", "os.system", "os.exec", "os.fork"),
    *("os.posix_spawn", "os.kill", "os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.link"),
    *("os.symlink", "os.truncate", "os.chmod", "os.chown", "os.utime"),
)


class ChildFailed(Exception):
    """Its text completes "The replay could not run: "."""


def in_child(function: Callable[[], T], step_seconds: float) -> T:
    """The result of `function`, which must be small and picklable."""
    seconds = round(min(max(STEPS * step_seconds, MIN_SECONDS), MAX_SECONDS))
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as results, _without_child_handler():
        try:
            child = _fork()
            if not child:
                _work(function, writing, seconds)
        except OSError as error:
            raise ChildFailed(f"the process could not fork: {error.strerror}") from None
        finally:
            os.close(writing)
        try:
            answer = results.read()
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # if SIGCHLD is ignored
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if not answer:
        raise ChildFailed(f"its child process crashed, or took more than {seconds} s")
    result: T = pickle.loads(answer)
    return result


def _fork() -> int:
    """Returns 0 in the child, with all signals blocked."""
    tables = [(table, table[:]) for table in _handler_tables()]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    child = -1
    try:
        for table, _ in tables:
            table.clear()
        # Python warns of a fork beside threads. The time limit covers the deadlock that it fears.
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
    finally:
        if child:
            for table, handlers in tables:
                table[:0] = handlers
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return child


def _handler_tables() -> list[list[Any]]:
    """The lists behind `os.register_at_fork`, which Python shows only to the garbage collector."""
    return [found for found in gc.get_referrers(_marker) if type(found) is list]


def _marker() -> None:
    """A fork handler that does nothing, by which `_handler_tables` finds the others."""


os.register_at_fork(before=_marker, after_in_parent=_marker, after_in_child=_marker)


@sdk.contextmanager
def _without_child_handler() -> Iterator[None]:
    """Keeps our child's exit from the program's SIGCHLD handler, but not its own children's."""
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
        with suppress(ChildProcessError):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                signal.raise_signal(signal.SIGCHLD)


def _work(function: Callable[[], object], results: int, seconds: int) -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.alarm(seconds)
        gc.disable()  # a finalizer might delete the program's files
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
            if number not in (results, nothing):
                os.dup2(nothing, number)
        sys.dont_write_bytecode = True
        sys.settrace(None)
        builtins.open = io.open = partial(_open_harmlessly, io.open)
        sys.addaudithook(_refuse_effects)
        torch.set_num_threads(1)  # the thread pool has not survived the fork
        os.write(results, pickle.dumps(function()))
    finally:
        posix._exit(0)  # `os._exit` is wrapped, to report the program's end


def _open_harmlessly(
    original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    """What a model logs to a file is discarded, so that its replay can go on."""
    return original(os.devnull if {"w", "a"} & set(mode) else file, mode, *args, **kwargs)


def _refuse_effects(event: str, arguments: tuple[Any, ...]) -> None:
    writes = (
        event == "open" and arguments[0] != os.devnull and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    )
    if writes or event.startswith(_REACHES_OUTSIDE):
        raise PermissionError(f"a replay may not reach outside its process ({event})")

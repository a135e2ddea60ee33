"""Asks the operating system whether a process has ended, and how."""

import os
import signal
from contextlib import suppress
from typing import NamedTuple

from debug_agent.protos.processes import birth, proc_stat

_EXIT_STATUS = 49
"""The index of the exit status in the result of `proc_stat`."""


class Exit(NamedTuple):
    code: int | None
    """Negative for a signal. None if unknown, as when its parent has already reaped it."""


def child_exit_code(pid: int) -> int | None:
    """For a child of this process that has ended; negative for a signal. It is not reaped."""
    with suppress(OSError, OverflowError):
        if found := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return found.si_status if found.si_code == os.CLD_EXITED else -found.si_status
    return None


def is_visible(pid: int, born: str) -> bool:
    """False for a process that is gone, on another machine, or in another container."""
    return bool(born) and birth(proc_stat(pid)) == born


def exit_of(pid: int, born: str) -> Exit | None:
    """How the process ended, or None while it runs. `is_visible` must have been true for it."""
    if birth(stat := proc_stat(pid)) != born:
        return Exit(None)
    if int(stat[1]) == os.getpid():
        return None if (code := child_exit_code(pid)) is None else Exit(code)
    # Until its parent collects it, /proc has the status; but 0 also stands for "not allowed".
    if len(stat) > _EXIT_STATUS and (status := int(stat[_EXIT_STATUS])) and stat[0] not in "Tt":
        with suppress(ValueError):
            return Exit(os.waitstatus_to_exitcode(status))
    return Exit(None) if stat[0] in "ZX" else None


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"

"""Makes another process's interpreter run `inside.py` at its next safe point."""

import os
import platform
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from debug_agent.agent.attach import detour, inside
from debug_agent.agent.attach.targets import RESTART, Target, run_its_python
from debug_agent.agent.errors import AgentError

GDB_SECONDS = 30.0

_REMOTE_EXEC = "import sys; sys.remote_exec(int(sys.argv[1]), sys.argv[2])"
_GDB_SETTINGS = (
    # Reading the symbols of a framework's libraries would stop the process for many seconds.
    *("auto-solib-add off", "auto-load off", "debuginfod enabled off"),
    *("may-insert-breakpoints off", "language c"),
)


def check_means(target: Target) -> None:
    """Raises AgentError if `send_call` cannot work on this machine or for this process."""
    if _has_remote_exec(target):
        return
    about = f"process {target.pid} runs Python {'.'.join(map(str, target.version))}"
    if platform.machine() != "x86_64" or " xsave" not in Path("/proc/cpuinfo").read_text():
        raise AgentError(f"{about}, and on this CPU attaching needs 3.14 or later; {RESTART}")
    if shutil.which("gdb") is None:
        raise AgentError(f"{about}, which takes gdb to attach to; install gdb, and put it on PATH")
    # gdb would look our functions up in the new file, and find the wrong addresses.
    maps = Path(f"/proc/{target.pid}/maps").read_bytes()
    if re.search(rb"(?m)/(lib)?python[^/\n]* \(deleted\)$", maps):
        raise AgentError(f"{about}, which has been replaced on disk since it started; {RESTART}")


def send_call(target: Target) -> None:
    if not _has_remote_exec(target):
        _send_by_gdb(target)
        return
    # sys.remote_exec works only between interpreters of the same version.
    done = run_its_python(target.pid, _REMOTE_EXEC, str(target.pid), inside.__file__)
    if done.returncode:
        reason = _last_line(done.stderr)
        raise AgentError(f"Python refuses ({reason}); {RESTART}")


def repeat_call(target: Target) -> None:
    """CPython 3.14 loses a call that lands in a frame without builtins, such as a named tuple's
    `__new__`. A new call replaces one that is still pending."""
    if _has_remote_exec(target):
        with suppress(AgentError, OSError):
            send_call(target)


def _has_remote_exec(target: Target) -> bool:
    return target.version >= (3, 14) and not target.is_embedded


def _send_by_gdb(target: Target) -> None:
    code = detour.Detour.to_run(inside.__file__)
    if (start := detour.find_room(target.pid, code.size)) is None:
        raise AgentError(f"its libraries leave no room for our call; {RESTART}")
    # gdb reads and writes files that have no name, so that it can finish even if we are killed.
    with tempfile.TemporaryFile() as script, tempfile.TemporaryFile() as output:
        script.write(_gdb_script(target.pid, code, start).encode())
        script.flush()
        settings = (word for setting in _GDB_SETTINGS for word in ("-iex", f"set {setting}"))
        gdb = subprocess.Popen(
            ["gdb", "-nx", "-batch", "--readnever", *settings, "-x", f"/dev/fd/{script.fileno()}"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[script.fileno()],
            env={name: x for name, x in os.environ.items() if not name.startswith("PYTHON")},
            start_new_session=True,  # out of the reach of Ctrl-C
        )
        is_overdue = False
        try:
            gdb.wait(GDB_SECONDS)
        except subprocess.TimeoutExpired:
            is_overdue = True  # no error: a thread that is stuck in the kernel cannot be stopped
        finally:
            _end(gdb, target)
        if gdb.returncode and not is_overdue:
            output.seek(0)
            said = _last_line(output.read().decode(errors="replace"))
            reason = said if gdb.returncode > 0 else "it was killed"
            raise AgentError(f"gdb has failed ({reason}); try again, or {RESTART}")


def _gdb_script(pid: int, code: detour.Detour, start: int) -> str:
    """gdb gives up at the first error. Only the last write has any effect on the process."""

    def write(offset: int, data: bytes) -> str:
        array = ",".join(f"(char){byte}" for byte in data)
        return f"set {{char[{len(data)}]}}{start + offset} = {{{array}}}"

    slots = (
        f"set {{long}}{start + detour.SLOTS_AT + 8 * number} = (long){expression}"
        for number, expression in enumerate(detour.SLOTS)
    )
    lines = [
        f"attach {pid}",
        "sharedlibrary libpython",
        "set $is_still_python = &Py_DecRef",
        # If the thread is still in the code of an earlier call, that call serves this request too.
        f"if (long)$pc < {start} || (long)$pc >= {start + detour.SLOTS_AT}",
        write(0, code.code),
        write(code.source_at, code.source),
        *slots,
        f"set $pc = {start + detour.ENTRY}",
        "end",
        "detach",
    ]
    return "\n".join([*lines, ""])


def _end(gdb: "subprocess.Popen[bytes]", target: Target) -> None:
    gdb.kill()
    if gdb.wait() < 0 and target.is_alive:
        # Attaching sends SIGSTOP, which takes effect if gdb has died before it could collect it.
        with suppress(ProcessLookupError):
            os.kill(target.pid, signal.SIGCONT)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]

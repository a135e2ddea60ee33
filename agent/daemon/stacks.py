"""Reads another process's Python stacks with py-spy."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PY_SPY_SECONDS = 10.0
MAX_FRAMES = 80


class Thread(NamedTuple):
    name: str
    frames: list[str]
    """Innermost first."""
    owns_gil: bool
    is_main: bool


def read_threads(pid: int) -> list[Thread]:
    """Does not pause the process. Returns [] if py-spy is missing or is denied access."""
    program = shutil.which("py-spy") or shutil.which("py-spy", path=Path(sys.executable).parent)
    if program is None:
        return []
    with suppress(OSError, ValueError, TypeError, LookupError):
        dump = json.loads(_output(program, "dump", "--json", "--nonblocking", "--pid", str(pid)))
        return [
            Thread(
                str(thread["thread_name"] or thread["thread_id"]),
                [
                    f"{f['filename']}:{f['line']} in {f['name']}"
                    for f in thread["frames"][:MAX_FRAMES]
                ],
                thread["owns_gil"],
                thread["os_thread_id"] == pid or thread["thread_name"] == "MainThread",
            )
            for thread in dump
        ]
    return []


def _output(*command: str) -> bytes:
    with suppress(subprocess.TimeoutExpired):
        return subprocess.run(
            command, capture_output=True, input=b"", timeout=PY_SPY_SECONDS
        ).stdout
    return b""

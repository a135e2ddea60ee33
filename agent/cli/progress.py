"""Shows that long work is going on: one line on standard error, and only on a terminal."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from debug_agent.agent.cli.output import cell, is_terminal

QUIET_SECONDS = 1.0
REDRAW_SECONDS = 0.25

_ERASE = "\r\x1b[K"


@contextmanager
def progress(text: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that updates the text. The line is erased on exit; print only after
    that."""
    started, done = time.monotonic(), threading.Event()

    def update(latest: str) -> None:
        nonlocal text
        text = latest

    def draw() -> None:
        if done.wait(QUIET_SECONDS):
            return
        with suppress(OSError):  # the terminal has gone
            while not done.is_set():
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                line = f"[{time.monotonic() - started:.0f}s] {cell(text)}"
                # The cursor waits at the start, so that a warning overwrites the line.
                print(f"{_ERASE}{line[: width - 1]}", end="\r", file=sys.stderr, flush=True)
                done.wait(REDRAW_SECONDS)
            print(_ERASE, end="", file=sys.stderr, flush=True)

    if not is_terminal(sys.stderr):
        yield update
        return
    thread = threading.Thread(target=draw, name="progress", daemon=True)
    thread.start()
    try:
        yield update
    finally:
        done.set()
        thread.join()

"""Shows that long work is going on: one line on standard error, and only on a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from debug_agent.agent.cli.output import cell, is_terminal

QUIET_SECONDS = 1.0


@contextmanager
def progress(text: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that updates the text. The line is erased on exit; print only after
    that."""
    if not is_terminal(sys.stderr):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    started = time.monotonic()

    def line() -> Text:
        seconds = time.monotonic() - started
        shown = f"[{seconds:.0f}s] {cell(text)}" if seconds >= QUIET_SECONDS else ""
        return Text(shown, no_wrap=True, overflow="crop")

    def update(latest: str) -> None:
        nonlocal text
        text = latest

    console = Console(stderr=True)
    with Live(console=console, get_renderable=line, transient=True, redirect_stdout=False):
        yield update

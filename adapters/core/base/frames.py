"""Finds the user's own line in a stack. Every adapter does so through a `Library`."""

import sys
from functools import lru_cache
from pathlib import Path
from types import FrameType, ModuleType

from debug_agent.protos.processes import is_installed

_OURS = f"{Path(__file__).parents[2]}/"
_GLUE = ("<frozen ", "<eval_with_key>", "/contextlib.py", "/typing_extensions.py")
"""What lies between a program and its framework: imports, generated fx code, and decorators."""


class Library:
    """The code that is not the user's: ours, and that of the given packages.

    Give a package by name if the program may not have imported it yet. With `installed`, all other
    installed packages count too, and so does Python's own library.
    """

    def __init__(self, *packages: ModuleType | str, installed: bool = False) -> None:
        self._names = [p if isinstance(p, str) else p.__name__ for p in packages]
        self._installed = installed
        self.holds = lru_cache(maxsize=4096)(self._holds)
        """Whether a file, or a `file:line`, belongs to the library. Cached for the hot path."""

    def user_frame(self) -> FrameType | None:
        """The innermost frame of this thread that is outside the library."""
        holds = self.holds
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and holds(frame.f_code.co_filename):
            frame = frame.f_back
        return frame

    def user_line(self) -> str:
        """`file:line` of `user_frame`, or an empty string if there is none."""
        return "" if (frame := self.user_frame()) is None else line_of(frame)

    def frames(self, limit: int = 12) -> list[str]:
        """The user's frames, innermost first; library frames between two are folded."""
        lines: list[str] = []
        folded = 0
        frame = self.user_frame()
        while frame is not None and len(lines) < limit:
            if self.holds(frame.f_code.co_filename):
                folded += 1
            else:
                lines += [f"({folded} library frames)"] if folded else []
                lines.append(f"{line_of(frame)} in {frame.f_code.co_name}")
                folded = 0
            frame = frame.f_back
        return lines

    def _holds(self, place: str) -> bool:
        # A graph may have been traced in another environment, so any installed copy counts.
        copies = (f"-packages/{name}/" for name in (*self._names, "debug_agent"))
        imported = filter(None, map(sys.modules.get, self._names))
        return (
            place.startswith((_OURS, *(f"{package.__path__[0]}/" for package in imported)))
            or any(part in place for part in (*_GLUE, *copies))
            or (self._installed and is_installed(place))
        )


def is_ours(place: str) -> bool:
    """Whether a file, or a `file:line`, is part of debug-agent's adapters."""
    return place.startswith(_OURS)


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"

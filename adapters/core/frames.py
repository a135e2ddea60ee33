"""Finds the user's own line in a stack."""

import sys
from pathlib import Path
from types import FrameType, ModuleType


class Library:
    """Directories whose frames are not the user's: ours, and those of the given packages."""

    def __init__(self, *packages: ModuleType) -> None:
        roots = [Path(__file__).parents[1], *(Path(p.__path__[0]) for p in packages)]
        self._prefixes = ("<frozen ", *(f"{root}/" for root in roots))

    def holds(self, filename: str) -> bool:
        return filename.startswith(self._prefixes)

    def user_line(self) -> str:
        """`file:line` of the innermost frame outside the library."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(self._prefixes):
            frame = frame.f_back
        return line_of(frame) if frame is not None else ""


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"

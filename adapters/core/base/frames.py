"""Finds the user's own line in a stack."""

import sys
from pathlib import Path
from types import FrameType, ModuleType


class Library:
    """Directories whose frames are not the user's: ours, and those of the given packages."""

    def __init__(self, *packages: ModuleType) -> None:
        roots = [Path(__file__).parents[2], *(Path(p.__path__[0]) for p in packages)]
        self._prefixes = ("<frozen ", *(f"{root}/" for root in roots))

    def holds(self, filename: str) -> bool:
        return filename.startswith(self._prefixes)

    def user_line(self) -> str:
        """`file:line` of the innermost frame outside the library."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(self._prefixes):
            frame = frame.f_back
        return line_of(frame) if frame is not None else ""

    def frames(self, limit: int = 12) -> list[str]:
        """The user's frames, innermost first; library frames between two are folded."""
        lines: list[str] = []
        folded = 0
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and len(lines) < limit:
            if self.holds(frame.f_code.co_filename):
                folded += 1
            else:
                lines += [f"({folded} library frames)"] if folded and lines else []
                lines.append(f"{line_of(frame)} in {frame.f_code.co_name}")
                folded = 0
            frame = frame.f_back
        return lines


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"

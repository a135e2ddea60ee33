"""Tells the user's frames from those of torch, torch_xla and ourselves."""

import contextlib
import sys
from collections.abc import Callable
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any

import torch
import torch_xla
import typing_extensions

from debug_agent.adapters.sdk import Library


class _Library(Library):
    """Also skips the frames between the user and torch_xla: decorators and generated fx code."""

    _WRAPPERS = (contextlib.__file__, typing_extensions.__file__, "<eval_with_key>")

    def holds(self, filename: str) -> bool:
        return super().holds(filename) or filename.startswith(self._WRAPPERS)


class _Installed(_Library):
    def holds(self, filename: str) -> bool:
        return super().holds(filename) or "-packages/" in filename


LIBRARY = _Library(torch, torch_xla)
_INSTALLED = _Installed(torch, torch_xla)
OURS = Library()


def user_frames() -> list[str]:
    """Innermost first. Frames of installed packages are left out, except the launching line."""
    launching, own = LIBRARY.frames(limit=1), _INSTALLED.frames()
    if not own:
        return LIBRARY.frames()
    return own if launching == own[:1] else [*launching, "(library frames)", *own]


def user_frame() -> FrameType | None:
    """The innermost frame outside the libraries."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and LIBRARY.holds(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def caller_at_users_line() -> Callable[..., Any]:
    """Returns a `call` whose frame has the file and line of the user's innermost frame.

    torch_xla takes the innermost Python frame for an op's source, and in our kernels that is ours.
    """
    if (frame := user_frame()) is None:
        return call
    return _call_at(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def call(function: Callable[[], Any]) -> Any:
    return function()


@lru_cache(maxsize=256)
def _call_at(file: str, line: int, name: str) -> Callable[..., Any]:
    code = (lambda function: function()).__code__
    return FunctionType(code.replace(co_filename=file, co_firstlineno=line, co_name=name), {})

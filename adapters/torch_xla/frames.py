"""Tells the user's frames from those of torch, torch_xla and ourselves."""

from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

from debug_agent.adapters.sdk import Library

LIBRARY = Library("torch", "torch_xla")
_INSTALLED = Library("torch", "torch_xla", installed=True)


def user_frames() -> list[str]:
    """Innermost first. Frames of installed packages are left out, except the launching line."""
    launching, own = LIBRARY.frames(limit=1), _INSTALLED.frames()
    if not own:
        return LIBRARY.frames()
    return own if launching == own[:1] else [*launching, "(library frames)", *own]


def caller_at_users_line() -> Callable[..., Any]:
    """Returns a `call` whose frame has the file and line of the user's innermost frame.

    torch_xla takes the innermost Python frame for an op's source, and in our kernels that is ours.
    """
    if (frame := LIBRARY.user_frame()) is None:
        return call
    return _call_at(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def call(function: Callable[[], Any]) -> Any:
    return function()


@lru_cache(maxsize=256)
def _call_at(file: str, line: int, name: str) -> Callable[..., Any]:
    code = (lambda function: function()).__code__
    return FunctionType(code.replace(co_filename=file, co_firstlineno=line, co_name=name), {})

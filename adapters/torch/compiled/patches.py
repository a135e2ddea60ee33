"""Wraps functions of PyTorch for as long as we are attached."""

from collections.abc import Callable
from functools import wraps
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[object, str, Callable[..., Any], Callable[..., Any]]] = []

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Has `around(original, *args, **kwargs)` called in place of `owner.name`."""
        original, made = getattr(owner, name), self._made

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if made else original(*args, **kwargs)

        made.append((owner, name, original, wrapper))
        setattr(owner, name, wrapper)

    def undo(self) -> None:
        """A wrapper that someone else has wrapped in turn stays, and only passes calls on."""
        made, self._made = self._made, []
        while made:
            owner, name, original, wrapper = made.pop()
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

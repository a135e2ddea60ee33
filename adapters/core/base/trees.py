"""Finds the tensors in a nested value."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

T = TypeVar("T")

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def children(value: Any) -> Iterator[tuple[object, object]]:
    """A container's items by key, index or field name; nothing for any other value."""
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, tuple | list):
        yield from zip(getattr(value, "_fields", range(len(value))), value, strict=False)
    elif isinstance(value, SimpleNamespace):
        yield from vars(value).items()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield field.name, getattr(value, field.name, None)


def leaves(value: object, leaf: type[T] | tuple[type[T], ...]) -> list[tuple[str, T]]:
    """Each instance of `leaf` within `value`, with its dotted path."""
    if isinstance(value, leaf):
        return [("", value)]
    found: list[tuple[str, T]] = []
    _collect(value, leaf, "", (), found)
    return found


def _collect(
    value: object,
    leaf: type[T] | tuple[type[T], ...],
    prefix: str,
    above: tuple[int, ...],
    found: list[tuple[str, T]],
) -> None:
    above = (*above, id(value))
    for key, child in children(value):
        if isinstance(child, leaf):
            found.append((f"{prefix}{key}", child))
        elif type(child) not in _SCALARS and id(child) not in above:
            _collect(child, leaf, f"{prefix}{key}.", above, found)

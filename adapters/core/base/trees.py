"""Finds the tensors in a nested value."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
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


def map_leaves(function: Callable[[Any], Any], value: Any, depth: int = 16) -> Any:
    """A copy of the containers in `value`, with `function` applied to all else but scalars."""
    if type(value) in _SCALARS:
        return value
    is_record = isinstance(value, SimpleNamespace) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    )
    is_sequence = type(value) in (tuple, list) or (
        isinstance(value, tuple) and hasattr(value, "_make")
    )
    if not depth or not (is_record or is_sequence or isinstance(value, dict | UserDict)):
        return function(value)
    items = [(key, map_leaves(function, child, depth - 1)) for key, child in children(value)]
    if is_sequence:
        return getattr(value, "_make", type(value))(child for _, child in items)
    result = copy.copy(value)
    for key, child in items:
        if isinstance(value, dict | UserDict):
            result[key] = child
        else:
            object.__setattr__(result, str(key), child)  # a dataclass may be frozen
    return result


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

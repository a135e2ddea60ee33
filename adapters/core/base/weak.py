"""A weak dictionary that runs no Python code when a key dies.

Python ignores an exception in a weak reference's callback or in `__del__`. If either were Python
code, a signal handler could run on top of it, and what the handler raises would be lost.
"""

import weakref
from collections.abc import Iterator, MutableMapping
from functools import partial
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakKeys(MutableMapping[K, V]):
    """Use it in place of `weakref.WeakKeyDictionary` where keys die on the program's threads."""

    def __init__(self) -> None:
        self._entries: dict[weakref.ref[K], tuple[V, weakref.ref[K]]] = {}

    def __getitem__(self, key: K) -> V:
        return self._entries[weakref.ref(key)][0]

    def __setitem__(self, key: K, value: V) -> None:
        plain = weakref.ref(key)
        # The callback is given the dead reference, which `pop` takes for its default.
        self._entries[plain] = value, weakref.ref(key, partial(self._entries.pop, plain))

    def __delitem__(self, key: K) -> None:
        del self._entries[weakref.ref(key)]

    def __iter__(self) -> Iterator[K]:
        return (key for plain in list(self._entries) if (key := plain()) is not None)

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries.clear()

    def pop_values(self) -> Iterator[V]:
        """Empties the dictionary."""
        while self._entries:
            yield self._entries.popitem()[1][0]

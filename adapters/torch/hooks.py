"""Module hooks that stay out of copies, pickles and TorchScript."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from debug_agent.adapters.torch import compat

_OURS = "_debug_agent_ids"


class Hook:
    """A forward hook, or pre-hook, that is given keyword arguments.

    The user's own handles point at the module's hook dictionaries, so those cannot be swapped for
    a filtering subclass. But they are OrderedDicts, which take attributes, and `pickle` and `copy`
    look `__reduce_ex__` up on the instance. TorchScript reads them by `values`; calls, by `items`.
    """

    def __init__(self, module: nn.Module, function: Callable[..., Any], *, before: bool) -> None:
        self._handle: RemovableHandle = (
            module.register_forward_pre_hook(function, with_kwargs=True)
            if before
            else module.register_forward_hook(function, with_kwargs=True, always_call=True)
        )
        self._tables = [weakref.ref(t) for t in compat.hook_tables(module) if self._handle.id in t]
        for reference in self._tables:
            attributes = vars(reference())
            if _OURS not in attributes:
                attributes[_OURS] = set()
                attributes["__reduce_ex__"] = partial(_reduce, reference)
                attributes["values"] = partial(_values, reference)
            attributes[_OURS].add(self._handle.id)

    def remove(self) -> None:
        self._handle.remove()
        for reference in self._tables:
            if (table := reference()) is not None:
                attributes = vars(table)
                attributes[_OURS].discard(self._handle.id)
                if not attributes[_OURS]:
                    del attributes[_OURS], attributes["__reduce_ex__"], attributes["values"]
        self._tables = []


def _theirs(reference: Callable[[], Any]) -> list[tuple[int, Any]]:
    table = reference()
    return [item for item in table.items() if item[0] not in getattr(table, _OURS)]


def _reduce(reference: Callable[[], Any], _protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_theirs(reference))


def _values(reference: Callable[[], Any]) -> list[Any]:
    return [hook for _, hook in _theirs(reference)]

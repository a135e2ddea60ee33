"""Module hooks that stay out of copies, pickles, TorchScript and Dynamo's sight."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


class Hiding:
    """Takes our hooks away while Dynamo traces, or it would guard on them and recompile.

    Dynamo does not guard on an empty table. It does on one that holds the user's hooks, so there
    ours must stay where it can see them.
    """

    def __init__(self, modules: Callable[[], list[nn.Module]]) -> None:
        self.hides_global_hook = False
        self._modules = modules
        self._on_modules = False
        self._depth = 0
        self._hidden: list[tuple[dict[int, Any], dict[int, Any]]] = []

    def hide(self, on_modules: bool = True) -> None:
        """Calls nest; follow each with `show`."""
        self._depth += 1
        if self._depth == 1:
            self._on_modules = on_modules
            self._take()

    def show(self) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            self._put_back()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For adding and removing hooks in the meantime."""
        self._put_back()
        try:
            yield
        finally:
            if self._depth:
                self._take()

    def _take(self) -> None:
        self.hides_global_hook = has_only_ours(compat.global_pre_hooks)
        tables = [compat.global_pre_hooks] if self.hides_global_hook else []
        for module in self._modules() if self._on_modules else ():
            own = compat.hook_tables(module)
            if all(key in getattr(table, _OURS, ()) for table in own for key in table):
                tables += own
        for table in filter(None, tables):
            self._hidden.append((table, dict(table.items())))
            table.clear()

    def _put_back(self) -> None:
        self.hides_global_hook = False
        while self._hidden:
            table, hooks = self._hidden.pop()
            table.update(hooks)


def has_only_ours(global_hooks: dict[int, Any]) -> bool:
    ours = f"{__package__}."
    return all(str(getattr(h, "__module__", "")).startswith(ours) for h in global_hooks.values())


def _theirs(reference: Callable[[], Any]) -> list[tuple[int, Any]]:
    table = reference()
    return [item for item in table.items() if item[0] not in getattr(table, _OURS)]


def _reduce(reference: Callable[[], Any], _protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_theirs(reference))


def _values(reference: Callable[[], Any]) -> list[Any]:
    return [hook for _, hook in _theirs(reference)]

"""Copies a module so that running the copy leaves the program alone."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn

from debug_agent.adapters.torch import compat

_KEPT_HOOKS = ("torch.nn.utils.",)
"""Hooks that compute a weight, as `weight_norm` does. Others may log, or run collectives."""


class Copier:
    """`deepcopy` would also copy whatever a module refers to, such as a whole trainer."""

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        self.pairs: list[tuple[nn.Module, nn.Module]] = []
        """Each module's copy, and the original."""
        self._copy_tensor = copy_tensor
        self._copies: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, nn.Module):
            return self._module(compat.unwrap(value))
        if isinstance(value, Tensor):
            return self._copies.setdefault(id(value), self._copy_tensor(value))
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, self(value.__self__))
        if type(value) in (list, tuple, set):
            return type(value)(map(self, value))
        if isinstance(value, dict):
            self._copies[id(value)] = result = copy.copy(value)
            for key, item in list(result.items()):
                result[key] = self(item)
            return result
        return value

    def _module(self, module: nn.Module) -> Any:
        if id(module) not in self._copies:
            self._copies[id(module)] = result = object.__new__(type(module))
            attributes = vars(result)
            for name, value in vars(module).items():
                attributes[name] = _hooks(value) if _is_hook_table(name, value) else self(value)
            compat.forget_compiled(result)
            self.pairs.append((result, module))
        return self._copies[id(module)]


def _is_hook_table(name: str, value: object) -> bool:
    return isinstance(value, dict) and name.startswith(("_forward_", "_backward_"))


def _hooks(table: dict[int, Any]) -> dict[int, Any]:
    kept = (item for item in table.items() if type(item[1]).__module__.startswith(_KEPT_HOOKS))
    return type(table)(kept)

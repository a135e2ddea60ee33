"""Serves `debug_agent.adapters` and its submodules under a second name, loaded only once."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

PACKAGE = "debug_agent.adapters"


class _Alias(MetaPathFinder, Loader):
    def __init__(self, name: str) -> None:
        self._name = name

    def _real(self, name: str) -> str:
        return PACKAGE + name.removeprefix(self._name)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.startswith(self._name + ".") and find_spec(self._real(fullname)):
            return ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._real(module.__name__))


def install(name: str) -> None:
    sys.modules[name] = import_module(PACKAGE)
    sys.meta_path.insert(0, _Alias(name))

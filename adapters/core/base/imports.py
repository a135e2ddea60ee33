"""Tells us when the program imports a framework, so that we never import one first."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

# Not that of blocks.py: `run` loads this file as every Python starts, and it must stay light.
from contextlib import AbstractContextManager, contextmanager  # noqa: TID251
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

ENTRY_POINTS = "debug_agent.adapters"
"""The group in which each adapter is listed under its framework's module name."""


class ImportWatcher(MetaPathFinder):
    """Calls `imported(name)` for each of `names`: now if it is loaded, else once it has loaded."""

    def __init__(self, names: Iterable[str], imported: Callable[[str], None]) -> None:
        self._waiting = set(names)
        self._finding: set[str] = set()
        self._imported = imported
        self._loading = 0
        self._loaded: list[str] = []

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in sorted(self._waiting):
            if sys.modules.get(name) is not None:
                self._announce(name)

    def stop(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _announce(self, name: str) -> None:
        if name in self._waiting:
            self._waiting.remove(name)
            self._imported(name)

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        """One framework may import another; neither is announced while one is half loaded."""
        self._loading += 1
        try:
            yield
            self._loaded.append(name)
        finally:
            self._loading -= 1
            while self._loaded and not self._loading:
                self._announce(self._loaded.pop(0))

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self._waiting or fullname in self._finding:
            return None
        self._finding.add(fullname)
        try:
            spec = find_spec(fullname)
        finally:
            self._finding.remove(fullname)
        if spec is not None and spec.loader is not None:
            spec.loader = _Announcing(spec.loader, self._importing)
        return spec


class _Announcing(Loader):
    """Stands in for a module's loader until the module runs."""

    def __init__(
        self, loader: Loader, importing: Callable[[str], AbstractContextManager[None]]
    ) -> None:
        self._loader = loader
        self._importing = importing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        with self._importing(module.__name__):
            self._loader.exec_module(module)

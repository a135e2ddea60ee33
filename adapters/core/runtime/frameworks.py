"""Loads each framework's adapter when the program imports that framework."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from debug_agent.adapters.core.base.guard import SIGNS_OF_DRIFT, Guard, is_from_signal_handler
from debug_agent.adapters.core.base.imports import ENTRY_POINTS, ImportWatcher
from debug_agent.adapters.core.base.patches import Patches
from debug_agent.adapters.core.base.trees import leaves
from debug_agent.adapters.core.runtime.adapter import AdapterMethods


class Frameworks:
    def __init__(self, make: Callable[[Any], AdapterMethods], guard: Guard) -> None:
        self.adapters: dict[str, AdapterMethods] = {}
        self.patches = Patches(guard.report)
        """The patches of all adapters. An adapter that fails to start leaves none behind."""
        self._make = make
        self._guard = guard
        self._entries = {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}
        self.states = dict.fromkeys(self._entries, "not imported")
        self._watcher = ImportWatcher(self._entries, self._load)

    def start(self) -> None:
        self._watcher.start()

    def require(self, name: str) -> AdapterMethods:
        """One of the adapters that another `builds_on`."""
        self._load(name)
        if name not in self.adapters:
            raise ImportError(f"it needs the adapter for {name}")
        return self.adapters[name]

    def _load(self, name: str) -> None:
        if self.states[name] != "not imported":
            return
        with self._guard:
            self.states[name] = "broken: see the problems"
            try:
                adapter_class = self._entries[name].load()
                for needed in adapter_class.builds_on:
                    self._load(needed)
                with self.patches.all_or_nothing():
                    adapter = self._make(adapter_class)
            except SIGNS_OF_DRIFT as error:
                if is_from_signal_handler(error):
                    raise
                self.states[name] = f"incompatible: {error}"
                self._guard.report(f"this version of {name} cannot be probed: {error}", error=error)
                return
            # Replaced, not changed: a loop over the adapters may be what imported the framework.
            self.adapters = {**self.adapters, name: adapter}
            self.states[name] = "active"

    def needs_lockstep(self) -> bool:
        return any(adapter.needs_lockstep() for adapter in self.adapters.values())

    def adopt(self, model: object, name: str) -> bool:
        """False makes `attach` raise, so it needs all adapters to work and refuse the model."""
        with self._guard:
            return any(adapter.adopt(model, name) for adapter in self.adapters.values()) or any(
                state not in ("active", "not imported") for state in self.states.values()
            )
        return True

    def owner(self, value: object) -> tuple[str, AdapterMethods] | None:
        """The adapter for the tensors in `value`, with its framework's name."""
        for name, adapter in self.adapters.items():
            if isinstance(value, adapter.tensor_types):
                return name, adapter
        for name, adapter in self.adapters.items():
            if adapter.tensor_types and leaves(value, adapter.tensor_types):
                return name, adapter
        return None

    def describe(self) -> dict[str, str]:
        remarks = {name: adapter.remarks() for name, adapter in self.adapters.items()}
        return {n: "; ".join([state, *remarks.get(n, ())]) for n, state in self.states.items()}

    def each(self, action: Callable[[AdapterMethods], object]) -> None:
        for adapter in self.adapters.values():
            with self._guard:
                action(adapter)

    def close(self) -> None:
        self._watcher.stop()
        self.each(lambda adapter: adapter.close())
        self.adapters = {}
        with self._guard:
            self.patches.undo()

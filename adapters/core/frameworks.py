"""Loads each framework's adapter when the program imports that framework."""

from collections.abc import Callable
from importlib.metadata import entry_points

from debug_agent.adapters.core.adapter import Adapter
from debug_agent.adapters.core.guard import Guard
from debug_agent.adapters.core.imports import ENTRY_POINTS, ImportWatcher
from debug_agent.adapters.core.trees import leaves


class Frameworks:
    def __init__(self, make: Callable[[type[Adapter]], Adapter], guard: Guard) -> None:
        self.adapters: dict[str, Adapter] = {}
        self._make = make
        self._guard = guard
        self._entries = {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}
        self.states = dict.fromkeys(self._entries, "not imported")
        self._watcher = ImportWatcher(self._entries, self._load)

    def start(self) -> None:
        self._watcher.start()

    def require(self, name: str) -> Adapter:
        """For an adapter that builds on another."""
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
                adapter = self._make(self._entries[name].load())
            except ImportError as error:
                self.states[name] = f"incompatible: {error}"
                self._guard.report(f"this version of {name} cannot be probed: {error}")
                return
            # Replaced, not changed: a loop over the adapters may be what imported the framework.
            self.adapters = {**self.adapters, name: adapter}
            self.states[name] = "active"

    def adopt(self, model: object, name: str) -> bool:
        """False only if the model is surely no framework's: our own failure is not the user's."""
        with self._guard:
            return any(adapter.adopt(model, name) for adapter in self.adapters.values()) or any(
                state not in ("active", "not imported") for state in self.states.values()
            )
        return True

    def owner(self, value: object) -> tuple[str, Adapter] | None:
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

    def each(self, action: Callable[[Adapter], object]) -> None:
        for adapter in self.adapters.values():
            with self._guard:
                action(adapter)

    def close(self) -> None:
        self._watcher.stop()
        self.each(lambda adapter: adapter.close())
        self.adapters = {}

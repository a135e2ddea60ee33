"""The action `call`: runs the user's functions on copies of tensors, in order, on our thread."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from debug_agent.adapters.core.base.budget import Lease
from debug_agent.adapters.core.base.guard import Guard
from debug_agent.adapters.core.base.worker import Worker
from debug_agent.adapters.core.record.access import Observation
from debug_agent.adapters.core.record.recorder import Recorder


@dataclass(frozen=True)
class Record:
    """What a callback receives. `value` is a read-only copy."""

    site: str
    source: str
    step: int
    rank: int
    phase: str
    value: NDArray[Any]
    extras: tuple[Any, ...]
    tensor: str
    path: str
    call: int


Callback = Callable[[Record], object]


class Callbacks:
    def __init__(self, named: Mapping[str, Callback], recorder: Recorder, guard: Guard) -> None:
        self.named = named
        self.worker = Worker("debug-agent callbacks", guard)
        self._recorder = recorder
        self._guard = guard

    def submit(
        self, seen: Observation, array: NDArray[Any], extras: tuple[Any, ...], lease: Lease
    ) -> None:
        """The lease is held until the callbacks have run."""
        self.worker.submit(lambda: self._run(seen, array, extras, lease))

    def _run(
        self, seen: Observation, array: NDArray[Any], extras: tuple[Any, ...], _: Lease
    ) -> None:
        site, tensor, path, phase = seen.key[:4]
        step, rank = seen.stamp.readings.ref.step, self._recorder.identity().rank
        record = Record(
            site, seen.site.source, step, rank, phase, array, extras, tensor, path, seen.call
        )
        for name in dict.fromkeys(state.probe.callback for state in seen.request.call):
            if failure := self._call(name, record):
                self._guard.report(failure, key=f"callback {name}")
                asking = [state for state in seen.request.call if state.probe.callback == name]
                self._recorder.lose(None, failure, asking)

    def _call(self, name: str, record: Record) -> str:
        if (callback := self.named.get(name)) is None:
            known = ", ".join(map(repr, sorted(self.named))) or "none"
            return f"no callback is registered as {name!r} (known: {known}); see register_callback"
        try:
            callback(record)
        except BaseException as error:  # noqa: BLE001  (the user's code, on our thread)
            return f"the callback {name!r} raised {error!r}"
        return ""

"""Puts off reading a tensor that a collective is still writing, so that we add no wait."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat

NEVER_AWAITED = "the program did not wait for the result of a collective within the step"


class _Waiting(NamedTuple):
    read: Callable[[], None]
    probes: sdk.Probes


class InFlight:
    def __init__(self) -> None:
        self.unwrap: dict[type, Callable[[Tensor], tuple[Tensor, bool]]] = {}
        """By wrapper type: a function that gives the inner tensor, and whether it has arrived."""
        self._waiting: dict[UntypedStorage, list[_Waiting]] = {}
        """By storage, since the program may wait for a view."""
        self._arrived: sdk.WeakKeys[UntypedStorage, None] = sdk.WeakKeys()

    def read(self, wrapper: Tensor, use: Callable[[Tensor], None], probes: sdk.Probes) -> None:
        """Calls `use` with the tensor inside, now or when it has its values."""
        tensor, is_done = self.unwrap[type(wrapper)](wrapper)
        if is_done or (storage := tensor.untyped_storage()) in self._arrived:
            use(tensor)
        else:
            self._waiting.setdefault(storage, []).append(_Waiting(lambda: use(tensor), probes))

    def arrived(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor and not compat.is_wrapped(tensor):
            self._arrived[storage := tensor.untyped_storage()] = None
            for waiting in self._waiting.pop(storage, ()):
                waiting.read()

    def give_up(self) -> None:
        while self._waiting:
            for waiting in self._waiting.popitem()[1]:
                sdk.explain_skip(waiting.probes, NEVER_AWAITED)

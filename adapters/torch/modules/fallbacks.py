"""What native/visits.h leaves to Python: whatever is rare, or takes long anyway."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measurer import Measurer
from debug_agent.adapters.torch.modules.checkpoints import Checkpoints
from debug_agent.adapters.torch.modules.hooks import runs_only_our_hooks
from debug_agent.adapters.torch.modules.views import watch_base
from debug_agent.adapters.torch.native._visits import GradientHook


class Fallbacks:
    def __init__(self, guard: sdk.Guard, tensors: sdk.TensorRecorder, measurer: Measurer) -> None:
        self.tensors = tensors
        self.absorbs = guard.absorbs
        self.record = measurer.record
        self.has_kernel = measurer.has_kernel
        self._guard = guard
        self._checkpoints = Checkpoints()
        self.may_be_repeated = self._checkpoints.remember
        self._on_leaves: sdk.WeakKeys[GradientHook, RemovableHandle] = sdk.WeakKeys()

    @staticmethod
    def tensors_in(value: object) -> list[tuple[str, Tensor]]:
        return sdk.leaves(value, Tensor)

    @staticmethod
    def arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
        return sdk.leaves(dict(enumerate(args)) | dict(kwargs), Tensor)

    @staticmethod
    def are_undisturbed(*modules: Callable[[], nn.Module | None]) -> bool:
        return all(runs_only_our_hooks(module()) for module in modules)

    def repeated_call(self, site: sdk.Site, readings: sdk.StepReadings) -> int:
        """The number of a call that is made during the backward pass."""
        repeated = self._checkpoints.repeated_call(site)
        return readings.ref.next_call(site.name, "recompute") if repeated is None else repeated

    def record_late(
        self,
        request: sdk.TensorRequest,
        site: sdk.Site,
        slot: int,
        call: int,
        readings: sdk.StepReadings,
        given: tuple[str, Tensor, int, int, int],
    ) -> None:
        """Records an input as its call ends. The row is stamped with the call's start."""
        _, tensor, version, seq, time = given
        if compat.version_of(tensor) == version:
            stamp = sdk.Stamp(readings, seq, time)
            self.record(request, site, slot, call, tensor, readings, (), None, False, stamp)

    def hook_leaf(self, leaf: Tensor, hook: GradientHook) -> None:
        self._on_leaves[hook] = leaf.register_hook(hook)

    def watch_base(self, view: Tensor, hook: GradientHook) -> None:
        watch_base(view, hook, self._guard)

    def end_step(self) -> None:
        self._checkpoints.clear()
        for handle in self._on_leaves.pop_values():
            handle.remove()  # a leaf outlives its step, and must not keep our hook

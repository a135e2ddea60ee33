"""Gradients of outputs, by tensor hooks: module backward hooks break in-place ops."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from debug_agent.adapters.core.guard import Guard
from debug_agent.adapters.torch import compat


@dataclass(eq=False, repr=False, slots=True)
class _Hook:
    """One object, where a closure would be a dozen for the garbage collector to follow."""

    guard: Guard
    record: Callable[..., None]
    arguments: tuple[object, ...]
    fired: bool = False

    __torch_unserializable__ = True  # or saving the tensor would warn that its hook is left out

    def __call__(self, gradient: Tensor | None) -> None:
        self.fired = True
        if gradient is not None:
            with self.guard:
                self.record(*self.arguments, gradient)


class Gradients:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._on_leaves: list[RemovableHandle] = []

    def watch(self, tensor: Tensor, record: Callable[..., None], *arguments: object) -> None:
        """Has `record` called with `arguments` and the gradient of `tensor` as it is now.

        No hook may refer to a tensor of the graph, or the graph would keep itself alive.
        """
        hook = _Hook(self._guard, record, arguments)
        if tensor.is_leaf:
            self._on_leaves.append(tensor.register_hook(hook))
            return
        compat.hook_gradient(tensor, hook)
        base = compat.base_of(tensor)
        if base is not None and not base.is_leaf and _is_plain(base) and base.dtype is tensor.dtype:
            _watch_base(tensor, base, hook)

    def release(self) -> None:
        """A leaf outlives its step, and would gather one more hook in each."""
        while self._on_leaves:
            self._on_leaves.pop().remove()


def window_on(base: Tensor, view: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes the view's part out of a gradient of `base`. It holds neither of the two."""
    layout = base.shape, base.stride()
    window = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
    return lambda gradient: gradient.new_empty_strided(*layout).copy_(gradient).as_strided(*window)


def _watch_base(view: Tensor, base: Tensor, hook: _Hook) -> None:
    """An in-place op on a view, such as the output of a Linear on a sequence, cuts the view's node
    out of the graph, hook and all. Its gradient is then a window on that of its base."""
    changed = compat.change_detector(view)
    window = window_on(base, view)

    def base_hook(gradient: Tensor | None) -> None:
        if gradient is not None and not hook.fired and changed():
            with hook.guard, compat.unobserved():
                hook.record(*hook.arguments, window(gradient))

    base.register_hook(unserializable_hook(base_hook))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_nested and not compat.is_transformed(tensor)

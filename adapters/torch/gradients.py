"""Gradients of outputs, by tensor hooks: module backward hooks break in-place ops."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from debug_agent.adapters.core.guard import Guard
from debug_agent.adapters.torch import compat


class Gradients:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._on_leaves: list[RemovableHandle] = []

    def watch(self, tensor: Tensor, record: Callable[[Tensor], None]) -> None:
        """Has `record` called with the gradient of `tensor` as it is now.

        No hook may refer to a tensor of the graph, or the graph would keep itself alive.
        """
        guard, fired = self._guard, False

        def hook(gradient: Tensor | None) -> None:
            nonlocal fired
            fired = True
            if gradient is not None:
                with guard:
                    record(gradient)

        handle = tensor.register_hook(hook)
        if tensor.is_leaf:
            self._on_leaves.append(handle)
            return
        base = compat.base_of(tensor)
        if base is None or base.is_leaf or not _is_plain(base) or base.dtype is not tensor.dtype:
            return

        # An in-place op on a view, such as the output of a Linear on a sequence, cuts the view's
        # node out of the graph, hook and all. Its gradient is then a window on that of its base.
        changed = compat.change_detector(tensor)
        window = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
        shape, strides = base.shape, base.stride()

        def base_hook(gradient: Tensor | None) -> None:
            if gradient is not None and not fired and changed():
                with guard, compat.unobserved():
                    laid_out = gradient.new_empty_strided(shape, strides).copy_(gradient)
                    record(laid_out.as_strided(*window))

        base.register_hook(base_hook)

    def release(self) -> None:
        """A leaf outlives its step, and would gather one more hook in each."""
        while self._on_leaves:
            self._on_leaves.pop().remove()


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_nested and not compat.is_transformed(tensor)

"""The gradient of a view that is written to in place, such as a Linear's output under a ReLU."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from debug_agent.adapters.sdk import Guard
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.native._visits import GradientHook


def window_on(base: Tensor, view: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes the view's part out of a gradient of `base`. It holds neither of the two."""
    layout = base.shape, base.stride()
    window = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
    return lambda gradient: gradient.new_empty_strided(*layout).copy_(gradient).as_strided(*window)


def watch_base(view: Tensor, hook: GradientHook, guard: Guard) -> None:
    """An in-place op cuts the view's node out of the graph, hook and all. The view's gradient is
    then a window on that of its base."""
    base = compat.base_of(view)
    if base is None or base.is_leaf or not _is_plain(base) or base.dtype is not view.dtype:
        return
    changed = compat.change_detector(view)
    window = window_on(base, view)

    def base_hook(gradient: Tensor | None) -> None:
        with guard:
            if gradient is not None and not hook.fired and changed() and _is_plain(gradient):
                with compat.unobserved():
                    hook(window(gradient))
                hook.fired = False  # the view's own node never runs, in a second pass either

    compat.hook_gradient(base, unserializable_hook(base_hook))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_nested and not compat.is_wrapped(tensor)

"""`debug_agent::tap`, the one op that graphs call. Its gate is read each time that it runs."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from debug_agent.adapters.core.session import session
from debug_agent.adapters.torch import compat as eager_compat
from debug_agent.adapters.torch.compiled import compat

if TYPE_CHECKING:
    from debug_agent.adapters.torch.compiled.runs import Run, Runs

FORWARD = -1


class _Running(threading.local):
    """A graph outlives the runtime that traced it, so this belongs to none."""

    run: "Run | None" = None


running = _Running()


def current_runs() -> "Runs | None":
    runtime = session.runtime
    adapter: Any = runtime and runtime.frameworks.adapters.get("torch")
    runs: Runs | None = adapter and adapter.compiled.runs()
    return runs


def backward_run() -> "Run | None":
    """The call whose backward graph is running."""
    if running.run is not None:  # the graph takes gradients itself
        return running.run
    runs = current_runs()
    return None if runs is None else runs.awaiting_gradients()


def _kernel(tensors: list[Tensor], mark: int, gradient_of: int) -> None:
    if gradient_of == FORWARD:
        if (run := running.run) is not None:
            run.play(mark, tensors)
    elif (run := backward_run()) is not None:
        run.gradient(mark, gradient_of, tensors[0])


_library = torch.library.Library("debug_agent", "DEF")
_library.define(
    "tap(Tensor[] tensors, int mark, int gradient_of) -> ()",
    tags=(torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe),
)
_library.impl("tap", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("debug_agent::tap", lambda *_: None, lib=_library)
TAP = torch.ops.debug_agent.tap.default
compat.keep_in_order(TAP)


@torch.fx.node.has_side_effect
def tap(mark: int, values: Sequence[Any], differentiated: Sequence[int]) -> None:
    """What Dynamo's graph calls: AOTAutograd traces through it, and other backends run it.

    `differentiated` are the positions of the values whose gradients are tapped as well.
    """
    if not values:
        return
    tensors = [value if isinstance(value, Tensor) else _as_tensor(value) for value in values]
    wanted = [i for i in differentiated if tensors[i].requires_grad and torch.is_grad_enabled()]
    if not any(map(compat.is_fake, tensors)):
        if (run := running.run) is not None:
            run.play(mark, tensors)
            for position in wanted:
                run.await_gradient(mark, position, tensors[position])
    elif not eager_compat.in_backward():  # where a checkpoint's body is traced a second time
        TAP([tensor.detach() for tensor in tensors], mark, FORWARD)
        for position in wanted:
            _trace_gradient(tensors[position], partial(_tap_gradient, mark, position))


def _as_tensor(number: Any) -> Tensor:
    is_float = isinstance(number, float | torch.SymFloat)
    return torch.scalar_tensor(number, dtype=torch.float64 if is_float else torch.int64)


def _tap_gradient(mark: int, position: int, gradient: Tensor) -> None:
    TAP([gradient.detach()], mark, position)


def _trace_gradient(tensor: Tensor, record: Callable[[Tensor], None]) -> None:
    """As `Gradients.watch`, but the hooks run once, while the backward graph is traced."""
    fired, version = False, compat.version_of(tensor)

    def hook(gradient: Tensor | None) -> None:
        nonlocal fired
        fired = True
        if gradient is not None:
            record(gradient)

    tensor.register_hook(hook)
    base = eager_compat.base_of(tensor)
    if base is None or base.is_leaf or base.dtype is not tensor.dtype:
        return
    window = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
    shape, strides, twin = base.shape, base.stride(), tensor.detach()

    def base_hook(gradient: Tensor | None) -> None:
        if gradient is not None and not fired and compat.version_of(twin) != version:
            record(gradient.new_empty_strided(shape, strides).copy_(gradient).as_strided(*window))

    base.register_hook(base_hook)

"""The two ops that graphs call, forward and backward. Gates are read each time that they run."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from debug_agent.adapters.core.session import session
from debug_agent.adapters.torch import compat as eager_compat
from debug_agent.adapters.torch.compiled import compat
from debug_agent.adapters.torch.gradients import window_on

if TYPE_CHECKING:
    from debug_agent.adapters.torch.compiled.runs import Run, Runs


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


def _forward(tensors: list[Tensor], mark: int) -> None:
    if (run := running.run) is not None:
        run.play(mark, tensors)


def _backward(gradient: Tensor, marks: list[int], positions: list[int]) -> None:
    if (run := backward_run()) is not None:
        run.gradients(gradient, marks, positions)


_library = torch.library.Library("debug_agent", "DEF")


def _define(name: str, arguments: str, kernel: Callable[..., None]) -> Any:
    tags = torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe
    _library.define(f"{name}({arguments}) -> ()", tags=tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"debug_agent::{name}", lambda *_: None, lib=_library)
    op = getattr(torch.ops.debug_agent, name).default
    compat.keep_in_order(op)
    return op


TAP = _define("tap", "Tensor[] tensors, int mark", _forward)
TAP_GRADIENT = _define("tap_gradient", "Tensor gradient, int[] marks, int[] positions", _backward)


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
        TAP([tensor.detach() for tensor in tensors], mark)
        for position in wanted:
            _trace_gradient(tensors[position], mark, position)


def _as_tensor(number: Any) -> Tensor:
    is_float = isinstance(number, float | torch.SymFloat)
    return torch.scalar_tensor(number, dtype=torch.float64 if is_float else torch.int64)


def _trace_gradient(tensor: Tensor, mark: int, position: int) -> None:
    """As `Gradients.watch`, but the hooks run once, while the backward graph is traced.

    A tensor is the output of some sites and the input of others. They share one op.
    """
    shared: Any = {} if tensor.grad_fn is None else tensor.grad_fn.metadata
    marks, positions = shared.setdefault((TAP_GRADIENT, tensor.output_nr), ([], []))
    marks.append(mark)
    positions.append(position)
    if len(marks) > 1:
        return
    fired, version = False, eager_compat.version_of(tensor)

    def record(gradient: Tensor) -> None:
        TAP_GRADIENT(gradient.detach(), marks, positions)

    def hook(gradient: Tensor | None) -> None:
        nonlocal fired
        fired = True
        if gradient is not None:
            record(gradient)

    tensor.register_hook(hook)
    base = eager_compat.base_of(tensor)
    if base is None or base.is_leaf or base.dtype is not tensor.dtype:
        return
    window, twin = window_on(base, tensor), tensor.detach()

    def base_hook(gradient: Tensor | None) -> None:
        if gradient is not None and not fired and eager_compat.version_of(twin) != version:
            record(window(gradient))

    base.register_hook(base_hook)

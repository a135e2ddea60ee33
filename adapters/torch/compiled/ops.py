"""The custom ops that forward and backward graphs call. They check their gates on every call."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from debug_agent.adapters.sdk import current_adapter
from debug_agent.adapters.torch import compat as eager_compat
from debug_agent.adapters.torch.compiled import compat, dtensors, inductor
from debug_agent.adapters.torch.compiled.graph_calls import GraphCall, GraphCalls
from debug_agent.adapters.torch.cuda.taps import TapTensor
from debug_agent.adapters.torch.modules.views import window_on

_CUDAGRAPH_TREES = "torch._inductor.cudagraph_trees"
"""Imported once torch.compile makes CUDA graphs."""


class _Running(threading.local):
    """Not part of a runtime, because a compiled graph outlives the runtime that traced it."""

    graph_call: GraphCall | None = None


running = _Running()
has_capturable_taps = threading.Event()
"""Set once a traced tap can stay inside a CUDA graph. Until then, a capture needs no Triton."""


def current_graph_calls() -> GraphCalls | None:
    adapter = current_adapter("torch")
    graph_calls: GraphCalls | None = adapter and adapter.compiled.graph_calls()
    return graph_calls


def call_in_backward() -> GraphCall | None:
    """The call whose backward graph is running."""
    if running.graph_call is not None:  # the forward graph itself computes gradients
        return running.graph_call
    graph_calls = current_graph_calls()
    return None if graph_calls is None else graph_calls.awaiting_gradients()


def _forward(tensors: list[Tensor], mark: int) -> None:
    if (graph_call := running.graph_call) is not None:
        graph_call.play(mark, tensors)


def _backward(gradient: Tensor, marks: list[int], positions: list[int]) -> None:
    if (graph_call := call_in_backward()) is not None:
        graph_call.gradients(gradient, marks, positions)


def _measure(tensors: list[Tensor], mark: int) -> None:
    _run_or_capture(tensors, lambda given: _forward(given, mark))


def _measure_gradient(gradient: Tensor, marks: list[int], positions: list[int]) -> None:
    _run_or_capture([gradient], lambda given: _backward(given[0], marks, positions))


def _run_or_capture(tensors: list[Tensor], play: Callable[[list[Tensor]], None]) -> None:
    """While torch.compile captures a CUDA graph, the tap is put off until each of its replays."""
    adapter = current_adapter("torch")
    if adapter is None:
        return
    if (script := adapter.measurer.script) is None or adapter.runtime.steps.script:
        # Under the program's own capture, hooks and taps work alike.
        with adapter.measurer.rings.in_graph_pool(_CUDAGRAPH_TREES in sys.modules):
            play(tensors)
        return
    with adapter.runtime.guard:
        if running.graph_call is not None:
            running.graph_call.layout.was_captured = True
        if script.taps is not None:
            in_order = adapter.runtime.steps.plan.has_action("checksum")
            taps = [TapTensor.of(script.taps.add(tensor, None, in_order)) for tensor in tensors]
            script.before.append(partial(play, [*taps]))


_library = torch.library.Library("debug_agent", "DEF")


def _define(name: str, arguments: str, kernel: Callable[..., None], capturable: bool) -> Any:
    tags = torch.Tag.flexible_layout, *([] if capturable else [torch.Tag.cudagraph_unsafe])
    _library.define(f"{name}({arguments}) -> ()", tags=tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"debug_agent::{name}", lambda *_: None, lib=_library)
    op = getattr(torch.ops.debug_agent, name).default
    compat.keep_in_order(op)
    return op


_FORWARD = "Tensor[] tensors, int mark"
_BACKWARD = "Tensor gradient, int[] marks, int[] positions"
TAP = _define("tap", _FORWARD, _forward, False)
TAP_GRADIENT = _define("tap_gradient", _BACKWARD, _backward, False)
# Inductor cuts a CUDA graph at each of the two above. These two stay inside it.
MEASURE = _define("measure", _FORWARD, _measure, True)
MEASURE_GRADIENT = _define("measure_gradient", _BACKWARD, _measure_gradient, True)
inductor.install()


def can_capture(examples: Sequence[Any]) -> bool:
    """Whether a tap on these values needs only the Triton kernel, on one device."""
    adapter = current_adapter("torch")
    if adapter is None or not all(isinstance(value, Tensor) for value in examples):
        return False
    devices = {example.device for example in examples}
    if len(devices) != 1 or any(example.dtype is torch.float64 for example in examples):
        return False
    return adapter.measurer.script is not None or adapter.measurer.rings.of(*devices) is not None


@torch.fx.node.has_side_effect
def tap(
    mark: int, values: Sequence[Any], differentiated: Sequence[int], capturable: bool = False
) -> None:
    """What Dynamo's graph calls: AOTAutograd traces through it, and other backends run it.

    `differentiated` are the positions of the values whose gradients are tapped as well.
    """
    if not values:
        return
    if capturable:
        has_capturable_taps.set()
    tensors = [value if isinstance(value, Tensor) else _as_tensor(value) for value in values]
    wanted = [i for i in differentiated if tensors[i].requires_grad and torch.is_grad_enabled()]
    if not any(map(compat.is_fake, tensors)):
        if (graph_call := running.graph_call) is not None:
            graph_call.play(mark, tensors)
            for position in wanted:
                graph_call.await_gradient(mark, position, tensors[position])
    elif not eager_compat.in_backward():  # where a checkpoint's body is traced a second time
        (MEASURE if capturable else TAP)([dtensors.for_tap(tensor) for tensor in tensors], mark)
        for position in wanted:
            _trace_gradient(
                MEASURE_GRADIENT if capturable else TAP_GRADIENT, tensors[position], mark, position
            )


def _as_tensor(number: Any) -> Tensor:
    is_float = isinstance(number, float | torch.SymFloat)
    return torch.scalar_tensor(number, dtype=torch.float64 if is_float else torch.int64)


def _trace_gradient(op: Any, tensor: Tensor, mark: int, position: int) -> None:
    """As in eager mode, but the hooks run once, while the backward graph is traced.

    One tensor may be the output of some sites and the input of others; they all share one op.
    """
    shared: Any = {} if tensor.grad_fn is None else tensor.grad_fn.metadata
    marks, positions = shared.setdefault((op, tensor.output_nr), ([], []))
    marks.append(mark)
    positions.append(position)
    if len(marks) > 1:
        return
    fired, version = False, eager_compat.version_of(tensor)
    placements = dtensors.placements_of(tensor)

    def record(gradient: Tensor) -> None:
        is_alike = dtensors.placements_of(gradient) == placements
        op(dtensors.for_tap(gradient), marks, positions if is_alike else [~p for p in positions])

    def hook(gradient: Tensor | None) -> None:
        nonlocal fired
        fired = True
        if gradient is not None:
            record(gradient)

    tensor.register_hook(hook)
    base = eager_compat.base_of(tensor)
    if base is None or base.is_leaf or base.dtype is not tensor.dtype or placements:
        return
    window, alias = window_on(base, tensor), tensor.detach()

    def base_hook(gradient: Tensor | None) -> None:
        if gradient is not None and not fired and eager_compat.version_of(alias) != version:
            record(window(gradient))

    base.register_hook(base_hook)

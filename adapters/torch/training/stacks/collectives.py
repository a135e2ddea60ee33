"""The results of asynchronous collectives, as `RowwiseParallel` returns. Such a tensor has no
values until the program waits for it, so it is measured then."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from debug_agent.adapters.torch.training.stacks.stack import Stack


def follow(stack: Stack, library: Any) -> None:
    cls = library.AsyncCollectiveTensor
    for name in ("trigger_wait", "wait"):
        stack.runtime.frameworks.patches.wrap(cls, name, partial(_wait, stack))
    stack.measurer.in_flight.unwrap[cls] = _inside


def _inside(tensor: Any) -> tuple[Tensor, bool]:
    return tensor.elem, tensor.completed


def _wait(stack: Stack, wait: Callable[[Any], Tensor], tensor: Any) -> Tensor:
    result = wait(tensor)
    if not is_compiling():
        with stack.runtime.guard:
            stack.measurer.in_flight.arrived(tensor.elem)
    return result

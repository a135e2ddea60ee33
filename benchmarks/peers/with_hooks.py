"""What people do without a tool: hooks of their own, or the detector that transformers ships."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers.debug_utils import DebugUnderflowOverflow

from benchmarks.measure import Step
from benchmarks.workloads import Workload
from debug_agent.adapters.core.base.trees import leaves


@contextmanager
def hand_written_hooks(work: Workload, only: Iterable[torch.nn.Module] = ()) -> Iterator[Step]:
    """The same figures of the same tensors, kept in a list and never stored."""
    rows = []

    def measure(tensor: torch.Tensor) -> None:
        x = tensor.detach().float()
        counts = x.isnan().sum(), x.isinf().sum(), (x == 0).sum()
        rows.append((*counts, *x.aminmax(), *torch.std_mean(x, correction=0), x.norm()))

    def hook(_module: object, _inputs: object, output: object) -> None:
        for _, tensor in leaves(output, torch.Tensor):
            measure(tensor)
            if tensor.requires_grad:
                tensor.register_hook(measure)

    with ExitStack() as stack:
        for module in only or work.model.modules():
            stack.enter_context(module.register_forward_hook(hook))
        yield work.step


@contextmanager
def underflow_overflow(work: Workload) -> Iterator[Step]:
    """It measures weights, inputs and outputs, but no gradient, and offers no way to remove it."""
    DebugUnderflowOverflow(work.model)
    yield work.step
    for module in work.model.modules():
        module._forward_hooks.clear()

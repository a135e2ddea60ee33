"""torch.distributed.pipelining: a stage is a part of one model, and first runs on made-up data."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from debug_agent.adapters.torch.training.muting import muted
from debug_agent.adapters.torch.training.stacks.stack import Stack


def follow(stack: Stack, library: Any) -> None:
    for cls in (library.stage.PipelineStage, library.stage._PipelineStage):
        for name in ("_prepare_forward_infra", "_prepare_backward_infra"):
            stack.runtime.frameworks.patches.wrap(cls, name, partial(_prepare, stack))
        stack.runtime.frameworks.patches.wrap(cls, "scale_grads", partial(_average, stack))


def _average(stack: Stack, run: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
    """The stage divides its gradients by the number of micro-batches."""
    result = run(stage, *args, **kwargs)
    with stack.runtime.guard:
        stack.unclipped.averaged(stage.submod.parameters())
    return result


def _prepare(stack: Stack, run: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
    """The stage learns its shapes here, from inputs that may be uninitialised memory."""
    with ExitStack() as unseen:
        with stack.runtime.guard:
            stack.runtime.steps.wake()
            if stack.runtime.sites.discovers:
                stack.models.adopt_stage(stage.submod, stage.group_size)
            unseen.enter_context(muted(stack.runtime.steps, stack.runtime.sites))
        return run(stage, *args, **kwargs)

"""Megatron-Core. Its optimizers need CUDA, so this follows the source of release 0.16 and has run
only against our own imitation of it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, distributed

from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.training.stacks.stack import NOT_MERGED, Stack
from debug_agent.adapters.torch.training.ties import Stretch, Tie


def follow_data_parallel(_stack: Stack, library: Any) -> None:
    compat.add_wrapper(library.DistributedDataParallel)


def follow_half_precision(_stack: Stack, library: Any) -> None:
    compat.add_wrapper(library.Float16Module)


def follow_optimizers(stack: Stack, library: Any) -> None:
    mixed, patches = library.Float16OptimizerWithFloat16Params, stack.runtime.frameworks.patches
    for cls in (mixed, library.DistributedOptimizer, library.FP32Optimizer):
        patches.wrap(cls, "step", partial(_update, stack))
        patches.wrap(cls, "clip_grad_norm", partial(_clip, stack))
        stack.for_each(cls, partial(_tie, stack))
    patches.wrap(library.ChainedOptimizer, "step", partial(_update, stack))


def _update(stack: Stack, step: Callable[..., Any], outer: Any, *args: Any, **kwargs: Any) -> Any:
    with stack.optimizers.update(outer) as update:
        with stack.runtime.guard:
            first = next(iter(getattr(outer, "chained_optimizers", [outer])), None)
            scaler = getattr(first, "grad_scaler", None)
            update.begin(getattr(first, "optimizer", None), scaler.scale if scaler else None)
        result = step(outer, *args, **kwargs)
        with stack.runtime.guard:
            update.is_skipped = not result[0]
    return result


def _clip(stack: Stack, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with stack.runtime.guard:
        stack.unclipped.library_clips()
    return clip(*args, **kwargs)


def _tie(stack: Stack, outer: Any) -> None:
    if getattr(outer, "optimizer", None) is None:  # this rank has nothing to train
        return
    stack.ties.add(outer, _masters(stack, outer))
    stack.optimizers.adopt(outer.optimizer, has_masters=True)


def _masters(stack: Stack, outer: Any) -> Iterator[tuple[Tensor, Tie]]:
    if hasattr(outer, "float16_groups"):
        for weight in (weight for group in outer.float16_groups for weight in group):
            yield weight, Tie(Stretch.whole(weight), weight.main_param)
    if not hasattr(outer, "model_float16_groups"):
        return
    # The distributed optimizer. Under model parallelism, a name means another array on each rank.
    is_whole = outer.data_parallel_group.size() == distributed.get_world_size()
    if not is_whole:
        stack.remark(f"Megatron: {NOT_MERGED}")
    groups = zip(outer.model_fp32_groups, outer.model_float16_groups, strict=True)
    for (full, half), group in zip(groups, outer.optimizer.param_groups, strict=True):
        for weight, master in zip([*full, *half], group["params"], strict=True):
            own = outer._get_model_param_range_map(weight)["param"]
            yield weight, Tie(Stretch(tuple(weight.shape), own.start, own.end, is_whole), master)
    # Parameters that only other ranks update must not be taken for ones without an optimizer.
    nothing = Tensor()
    for weight in (weight for buffer in outer.buffers for weight in buffer.params):
        if weight not in outer.model_param_gbuf_map:
            yield weight, Tie(Stretch(tuple(weight.shape), 0, 0), nothing)

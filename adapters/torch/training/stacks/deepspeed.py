"""DeepSpeed: its engine is a wrapper, its optimizers keep flat masters, and one of its updates
calls the real optimizer once for each group of parameters."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, distributed
from torch.optim import Optimizer

from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measure.shards import Parts
from debug_agent.adapters.torch.training.stacks.stack import NOT_MERGED, Stack
from debug_agent.adapters.torch.training.ties import Stretch, Tie

Found = Iterator[tuple[Tensor, Tie]]

UNREADABLE = "DeepSpeed keeps some weights quantized or on NVMe; those are not measured"


def follow(stack: Stack, library: Any) -> None:
    engine = library.DeepSpeedEngine
    stack.runtime.frameworks.patches.wrap(engine, "_take_model_step", partial(_update, stack))
    compat.add_wrapper(engine)
    stack.runtime.frameworks.patches.wrap(engine, "clip_fp32_gradients", partial(_clip, stack))
    stack.for_each(engine, partial(_tie, stack, set()))


def _update(stack: Stack, step: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    with stack.optimizers.update(engine) as update:
        with stack.runtime.guard:
            has_scaler = engine.fp16_enabled()
            update.begin(_inner(engine), engine.optimizer.loss_scale if has_scaler else None)
        result = step(engine, *args, **kwargs)
        with stack.runtime.guard:
            update.is_skipped = not engine.was_step_applied()
    return result


def _inner(engine: Any) -> Optimizer | None:
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    return inner if isinstance(inner, Optimizer) else None


def _clip(stack: Stack, clip: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
    with stack.runtime.guard:
        given = None
        if gradients := getattr(owner, "fp32_groups_gradient_flat_partition", None):  # bfloat16
            given = dict(zip(map(id, owner.fp32_groups_flat_partition), gradients, strict=True))
        elif masters := getattr(owner, "fp32_partitioned_groups_flat", None):  # ZeRO 3
            given = {id(masters[args[0]]): masters[args[0]].grad}
        stack.unclipped.library_clips(_loss_scale(owner), given)
    return clip(owner, *args, **kwargs)


def _loss_scale(owner: Any) -> float:
    """What the gradients are about to be divided by. It is 1 when the engine itself clips."""
    return float(owner.loss_scale) if hasattr(type(owner), "unscale_and_clip_grads") else 1


def _tie(stack: Stack, wrapped: set[type], engine: Any) -> None:
    """`wrapped` are the classes of optimizers whose clipping we follow already."""
    if "optimizer" not in vars(engine):  # its constructor has raised
        return
    outer, inner = engine.optimizer, _inner(engine)
    is_whole = _spans_all_ranks(engine.data_parallel_group) and not engine.has_moe_layers
    ties = {
        id(weight): (weight, Tie(Stretch.whole(weight), None, is_replicated=is_whole))
        for weight in engine.module.parameters()
    }
    has_masters = inner is not None and inner is not outer
    if has_masters:
        masters = list(_masters(outer, is_whole))
        ties |= {id(weight): (weight, tie) for weight, tie in masters}
        if not masters:
            stack.remark(f"DeepSpeed's {type(outer).__name__} is unknown, so its state is not seen")
        elif (cls := type(outer)) not in wrapped:
            wrapped.add(cls)
            clip = "unscale_and_clip_grads" if hasattr(cls, "unscale_and_clip_grads") else "step"
            stack.runtime.frameworks.patches.wrap(cls, clip, partial(_clip, stack))
    stored = partial(_stored, stack, is_whole)
    for key, (weight, tie) in ties.items():
        if hasattr(weight, "ds_tensor"):  # ZeRO 3 partitions frozen parameters too
            ties[key] = weight, tie._replace(is_replicated=False, stored=stored)
    if engine.zero_optimization() and not is_whole:
        stack.remark(f"DeepSpeed: {NOT_MERGED}")
    stack.ties.add(engine, ties.values())
    if inner is not None:
        stack.optimizers.adopt(inner, has_masters)


def _masters(outer: Any, is_whole: bool) -> Found:
    tie = partial(Tie, is_replicated=is_whole)
    if masters := getattr(outer, "fp32_partitioned_groups_flat", None):  # ZeRO 3
        for weights, master in zip(outer.fp16_groups, masters, strict=True):
            at = 0
            for weight in weights:
                yield weight, tie(_partition(weight, is_whole), master, at)
                at += weight.partition_numel()
    elif groups := getattr(outer, "bit16_groups", None) or getattr(outer, "bf16_groups", None):
        # ZeRO 1 and 2 cut each group's buffer into a piece for each rank, wherever the cuts fall.
        for weights, group in zip(groups, outer.optimizer.param_groups, strict=True):
            for weight in weights:
                start = size = at = 0
                if (fragment := weight._hp_mapping) is not None:
                    own, at = fragment.lp_fragment_address, fragment.hp_fragment_address.start
                    start, size = own.start, own.numel
                stretch = Stretch(tuple(weight.shape), start, start + size, is_whole)
                yield weight, tie(stretch, group["params"][0], at)
    elif hasattr(outer, "fp32_groups_flat"):  # half precision without ZeRO
        for weights, master in zip(outer.fp16_groups, outer.fp32_groups_flat, strict=True):
            at = 0
            for weight in weights:
                yield weight, tie(Stretch.whole(weight), master, at)
                at += weight.numel()
    elif hasattr(outer, "fp32_groups"):  # the same, with a master for each parameter
        for weights, masters in zip(outer.fp16_groups, outer.fp32_groups, strict=True):
            for weight, master in zip(weights, masters, strict=True):
                yield weight, tie(Stretch.whole(weight), master)


def _partition(weight: Any, is_whole: bool) -> Stretch:
    """ZeRO 3 pads each parameter, and gives each rank an equal piece."""
    size, group = weight.partition_numel(), weight.ds_process_group
    start = min(size * distributed.get_rank(group), weight.ds_numel)
    stop = min(start + size, weight.ds_numel)
    return Stretch(tuple(weight.ds_shape), start, stop, is_whole)


def _stored(stack: Stack, is_whole: bool, weight: Any) -> Parts:
    piece = weight.ds_tensor
    if piece.numel() != piece.ds_numel or piece.dtype is not weight.dtype:
        stack.remark(UNREADABLE)
        return Parts()
    return _partition(weight, is_whole).within(piece)


def _spans_all_ranks(group: Any) -> bool:
    return bool(distributed.get_world_size(group) == distributed.get_world_size())

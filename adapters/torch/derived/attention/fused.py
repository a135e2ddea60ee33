"""Attention that is one op. Its logits never exist, so we multiply the queries and keys again."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.derived.attention.extremes import (
    UnreadableError,
    query_extremes,
    widened,
)
from debug_agent.adapters.torch.measure import tensors
from debug_agent.adapters.torch.measure.shards import local_part

NOT_DENSE = "attention on nested, quantized or subclassed tensors is not read"
SPLIT = "attention on DTensors is only read if they are split by batch or by head"


def is_fused(name: str) -> bool:
    is_forward = "scaled_dot_product" in name and "backward" not in name
    return (is_forward and name.startswith("aten.")) or name == compat.FUSED_MULTIHEAD


def extremes_of(name: str, given: dict[str, Any]) -> Tensor | None:
    """`given` are the op's arguments, by the names in its schema. None if there is no logit."""
    query, key = _local(given["query"], 2), _local(given["key"], 2)
    if not (query.numel() and key.numel()):
        return None
    if name == compat.FUSED_MULTIHEAD:
        return _of_multihead(query, key, given)
    mask = given.get("attn_mask", given.get("attn_bias"))
    diagonal = None
    if given.get("is_causal"):
        diagonal = key.shape[-2] - query.shape[-2] if name == compat.FLASH_ATTENTION else 0
    mask = None if mask is None else _local(mask, 0)
    return _of_product(query, key, given.get("scale"), mask, diagonal)


def _of_multihead(query: Tensor, key: Tensor, given: dict[str, Any]) -> Tensor:
    """`nn.MultiheadAttention` in evaluation, which projects inside the op."""
    projections = zip((query, key), *(given[n].chunk(3) for n in _PROJECTION), strict=False)
    query, key = (
        functional.linear(*projection).unflatten(-1, (given["num_head"], -1)).transpose(1, 2)
        for projection in projections
    )
    if (mask := given.get("mask")) is not None:
        is_by_key = given.get("mask_type") == compat.KEY_PADDING_MASK
        mask = (mask[:, None, None] if is_by_key else mask) == 0
    return _of_product(query, key, None, mask, None)


def _of_product(
    query: Tensor, key: Tensor, scale: float | None, mask: Tensor | None, diagonal: int | None
) -> Tensor:
    """With a `diagonal`, query i sees the keys up to i + diagonal."""
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    key = widened(key)
    if min(query.dim(), key.dim()) > 2 and 1 < key.shape[-3] < query.shape[-3]:  # grouped queries
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    leading = torch.broadcast_tensors(query[..., :1, :1], key[..., :1, :1])[0].shape[:-2]
    queries, keys = query.shape[-2], key.shape[-2]
    columns = key.contiguous().mT  # or each block's product would copy it
    positions = torch.arange(max(queries, keys), device=query.device)

    def block(rows: slice) -> tuple[Tensor, list[Tensor]]:
        seen, masks = keys, []
        if diagonal is not None:
            seen = min(max(rows.stop + diagonal, 1), keys)
            masks.append(positions[:seen] > positions[rows, None] + diagonal)
        if mask is not None:
            own = mask.expand(*mask.shape[:-2], queries, keys)[..., rows, :seen]
            masks.append(~own if own.dtype is torch.bool else own <= sdk.attention.MASKING_BIAS)
        return (widened(query[..., rows, :]) @ columns[..., :seen]).mul_(scale), masks

    return query_extremes((*leading, queries, keys), block)


def _local(tensor: Tensor, whole_axes: int) -> Tensor:
    if (part := local_part(tensor)) is not None:
        last = slice(tensor.dim() - whole_axes, None)
        if part[1] is None or part[0].shape[last] != tensor.shape[last]:
            raise UnreadableError(SPLIT)
        tensor = part[0]
    if not tensors.can_copy(tensor) or (whole_axes and tensor.itemsize == 1):
        raise UnreadableError(NOT_DENSE)
    return tensor


_PROJECTION = "qkv_weight", "qkv_bias"

"""Reduces attention logits to each query's smallest and largest, a few queries at a time."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from debug_agent.adapters import sdk

BLOCK_VALUES = 1 << 22
MIN_BLOCK_QUERIES = 32
"""With fewer, a block would take longer to read its keys than to multiply them."""

Block = Callable[[slice], tuple[Tensor, list[Tensor]]]
"""For some queries: their logits, which we may overwrite, and masks that are True where hidden."""


class UnreadableError(Exception):
    """Attention was found, but its logits cannot be known. The message is for `status`."""


def query_extremes(shape: Sequence[int], block: Block) -> Tensor:
    """For logits of `shape` [..., queries, keys], a tensor [..., queries, 2]. Waits for nothing."""
    *leading, queries, keys = shape
    size = max(BLOCK_VALUES // (math.prod(leading) * keys), MIN_BLOCK_QUERIES)
    found = None
    for start in range(0, queries, size):
        rows = slice(start, min(start + size, queries))
        logits, masks = block(rows)
        if found is None:  # small results between freed blocks would fragment the heap
            found = logits.new_empty((*leading, queries, 2))
        for column, (reduce, neutral) in enumerate(_REDUCTIONS):
            for hidden in masks:
                logits.masked_fill_(hidden, neutral)
            found[..., rows, column] = reduce(logits, -1)
    assert found is not None
    filled: Tensor = sdk.attention.fill_blind_queries(torch, found)
    return filled


def widened(tensor: Tensor, copy: bool = False) -> Tensor:
    return tensor.to(torch.float64 if tensor.dtype is torch.float64 else torch.float32, copy=copy)


_REDUCTIONS = (torch.amin, math.inf), (torch.amax, -math.inf)

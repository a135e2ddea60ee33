"""What `attention_logits` means in every framework: [..., queries, 2], each query's smallest and
largest logit among the keys that it may see."""

import math
from typing import Any

KIND = "attention_logits"
MASKING_BIAS = -1000.0
"""Adding this, or less, masks a position. Models use -1e4, -1e9, the dtype's minimum and -inf."""


def fill_blind_queries(xp: Any, extremes: Any) -> Any:
    """A query that sees no key comes as (inf, -inf). It gets 0, or the logit nearest to 0 if all
    have one sign, so that the tensor's min and max stay true. `xp` is `torch` or `jax.numpy`."""
    finite = xp.isfinite(extremes)
    low = xp.min(xp.where(finite, extremes, math.inf))
    high = xp.max(xp.where(finite, extremes, -math.inf))
    filler = xp.where(low > high, 0, xp.where(low > 0, low, xp.where(high < 0, high, 0)))
    return xp.where(extremes[..., :1] > extremes[..., 1:], filler, extremes)

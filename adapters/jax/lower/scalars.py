"""Carries a noted scalar, such as the loss, out of a program as a summary.

A summary counts infinities without their signs. So -inf travels as the lowest finite float32.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

_MINUS_INF = np.finfo(np.float32).min


def encode(x: Any) -> Any:
    x = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
    return jnp.where(x == -math.inf, _MINUS_INF, x)


def mean(summary: Any) -> float:
    """The mean of the values that `encode` was given."""
    if summary["nan"]:
        return math.nan
    if summary["min"] == _MINUS_INF:
        return math.nan if summary["inf"] else -math.inf
    return math.inf if summary["inf"] else float(summary["mean"])

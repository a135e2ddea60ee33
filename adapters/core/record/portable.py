"""The kernel's statistics in array operations, for tensors that live on a device.

`xp` is the framework's namespace (`torch`, `jax.numpy`). The operations have static shapes and
never read a value on the host. `finish` turns their small results into the kernel's answer.
"""

import math
from collections.abc import Sequence
from typing import Any

from debug_agent.protos import histogram
from debug_agent.protos.summary import HAS_CHECKSUM, MEASURED, Summary

# Where the largest value passes 2**threshold, all are multiplied by 2**scale, so that their squares
# stay in range; likewise below 2**-threshold. Powers of two scale exactly.
_RESCALING = {4: ((30, -55), (80, -100)), 8: ((400, -600),)}

UNCOUNTED = histogram.VALUE_CELLS
"""A spare cell, for the elements that a histogram leaves to the summary."""
CELLS = UNCOUNTED + 1


def reduce(xp: Any, x: Any) -> tuple[list[Any], list[Any]]:
    """Three integer and six floating scalars, for a non-empty float32 or float64 array."""
    finite = xp.isfinite(x)
    count = xp.sum(finite)
    low = xp.min(xp.where(finite, x, math.inf))
    high = xp.max(xp.where(finite, x, -math.inf))
    size = xp.maximum(-low, high)
    scale = one = xp.ones_like(size)
    for threshold, power in _RESCALING[x.dtype.itemsize]:
        scale = xp.where(size > 2.0**threshold, one * 2.0**power, scale)
        scale = xp.where(size < 2.0**-threshold, one * 2.0**-power, scale)
    # Measuring from a first estimate of the mean keeps a small spread from being rounded away.
    scaled = xp.where(finite, x * scale, 0)
    origin = xp.sum(scaled) / xp.maximum(count, xp.ones_like(count))
    distance = xp.where(finite, scaled - origin, 0)
    return (
        [count, xp.sum(xp.isnan(x)), xp.sum(x == 0)],
        [low, high, scale, origin, xp.sum(distance), xp.sum(distance * distance)],
    )


def checksum(xp: Any, words: Any, positions: Any) -> Any:
    """The checksum of part of a tensor, from its int32 words and their int32 positions from 1."""

    def shifted(h: Any, bits: int) -> Any:
        return h ^ ((h >> bits) & ((1 << (32 - bits)) - 1))

    h = words + positions * (0x9E3779B9 - 2**32)
    h = shifted(h, 16) * (0x85EBCA6B - 2**32)
    h = shifted(h, 13) * (0xC2B2AE35 - 2**32)
    return xp.sum(shifted(h, 16))


def float_cells(xp: Any, x: Any, bits: Any) -> Any:
    """Each element's cell, for a float32 or float64 array and its bits as signed integers."""
    width, half = 8 * x.dtype.itemsize, histogram.FLOAT_CELLS // 2
    fraction_bits, extra_bias = (23, 0) if width == 32 else (52, 1023 - 127)
    level = (((bits & (2 ** (width - 1) - 1)) - 1) >> fraction_bits) - extra_bias
    level = _clamp(xp, level, 0, half - 2)
    return xp.where(xp.isfinite(x) & (x != 0), xp.where(bits < 0, level + half, level), UNCOUNTED)


def value_cells(xp: Any, x: Any) -> Any:
    """Each element's cell, as a float, for integers that have been cast to floats."""
    return xp.where(xp.isfinite(x), _clamp(xp, x, -1, histogram.VALUES) + 1, UNCOUNTED)


def _clamp(xp: Any, x: Any, low: int, high: int) -> Any:
    return xp.where(x < high, xp.where(x > low, x, low), high)


def finish(numel: int, parts: Sequence[tuple[Sequence[int], Sequence[float]]]) -> Summary:
    """Merges the results of `reduce` over a tensor's parts. A fourth integer is a `checksum`."""
    finite, nan, zeros, *checks = [sum(c) for c in zip(*(p[0] for p in parts), strict=True)]
    flags = MEASURED | (HAS_CHECKSUM if checks else 0)
    summary = Summary(
        numel, nan, numel - finite - nan, zeros, checksum=sum(checks) % 2**32, flags=flags
    )
    if not finite:
        return summary
    moments = []
    for (count, *_), (_, _, scale, origin, total, squares) in parts:
        if count:
            spread = math.sqrt(max(squares / count - (total / count) ** 2, 0.0))
            moments.append((count / finite, (origin + total / count) / scale, spread / scale))
    low, high = min(p[1][0] for p in parts), max(p[1][1] for p in parts)
    mean = min(max(sum(weight * m for weight, m, _ in moments), low), high)
    # Halved, so that the gap between two huge means cannot overflow.
    terms = [math.sqrt(w) * term for w, m, s in moments for term in (s / 2, m / 2 - mean / 2)]
    std = 0.0 if low == high else 2 * math.hypot(*terms)
    l2 = math.sqrt(finite) * math.hypot(mean, std)
    return summary._replace(min=low, max=high, mean=mean, std=std, l2=l2)

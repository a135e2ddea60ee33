"""A curve as a short run of characters."""

import math
import sys
from collections.abc import Sequence

BLOCKS = "▁▂▃▄▅▆▇█"
ASCII = "_.:-=+*#"
NOT_FINITE = "!"


def sparkline(values: Sequence[float | None]) -> str:
    """Scaled linearly from its own lowest value to its highest. None leaves a gap."""
    levels = BLOCKS if getattr(sys.stdout, "encoding", "").lower().startswith("utf") else ASCII
    finite = [value for value in values if value is not None and math.isfinite(value)]
    scale = max(map(abs, finite), default=0) or 1  # scaled, since `high - low` can overflow
    low, high = min(finite, default=0) / scale, max(finite, default=0) / scale

    def mark(value: float | None) -> str:
        if value is None:
            return " "
        if not math.isfinite(value):
            return NOT_FINITE
        return levels[round((value / scale - low) / ((high - low) or 1) * (len(levels) - 1))]

    return "".join(map(mark, values))

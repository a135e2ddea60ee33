"""The statistics of one tensor. Each is declared here, once.

The packed layout, the columns of `stats`, the merging of shards and the values of a rule's `stat`
all follow from `Summary`. adapters/native/statistics.h has the same fields in the same order.
"""

import math
import struct
from typing import Annotated, NamedTuple, get_type_hints

MEASURED = 1
HAS_CHECKSUM = 2
HAS_HISTOGRAM = 4
"""The counts then follow the packed `Summary`; see histogram.py."""


class Statistic(NamedTuple):
    code: str
    """For `struct`: "q" for a count, "d" for a figure."""
    of_calls: str
    """The SQL aggregate that makes one value of a step's calls. Extremes should survive it."""
    of_shards: str
    """The SQL that merges a tensor's shards. It can use a shard's share of the finite values
    (`weight`), the largest magnitude in the whole (`scale`, which keeps squares finite), and the
    whole's mean over `scale` (`centre`)."""


_STD = "any_value(scale) * sqrt(sum(weight * ((std / scale) ^ 2 + (mean / scale - centre) ^ 2)))"
_L2 = "any_value(scale) * sqrt(sum((l2 / scale) ^ 2))"


class Summary(NamedTuple):
    """`min` to `l2` cover the finite values, and are NaN when there are none."""

    numel: Annotated[int, "q"]
    nan: Annotated[int, Statistic("q", "sum", "sum(nan)::BIGINT")] = 0
    inf: Annotated[int, Statistic("q", "sum", "sum(inf)::BIGINT")] = 0
    zeros: Annotated[int, Statistic("q", "sum", "sum(zeros)::BIGINT")] = 0
    min: Annotated[float, Statistic("d", "min", "min(min)")] = math.nan
    max: Annotated[float, Statistic("d", "max", "max(max)")] = math.nan
    mean: Annotated[float, Statistic("d", "avg", "any_value(centre * scale)")] = math.nan
    std: Annotated[float, Statistic("d", "max", _STD)] = math.nan
    l2: Annotated[float, Statistic("d", "max", _L2)] = math.nan
    checksum: Annotated[int, "I"] = 0
    flags: Annotated[int, "I"] = 0

    def pack(self) -> bytes:
        return LAYOUT.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> "Summary":
        return cls._make(LAYOUT.unpack_from(packed))


_HINTS = get_type_hints(Summary, include_extras=True)
_SPECS = {name: hint.__metadata__[0] for name, hint in _HINTS.items()}

STATISTICS = {name: spec for name, spec in _SPECS.items() if isinstance(spec, Statistic)}
"""The other fields of a `Summary` only describe these, and have just a `struct` code."""
COUNTS = tuple(name for name, spec in STATISTICS.items() if spec.code == "q")
FIGURES = tuple(name for name in STATISTICS if name not in COUNTS)

NUMPY_FIELDS = [(name, "<" + getattr(spec, "code", spec)) for name, spec in _SPECS.items()]
LAYOUT = struct.Struct("<" + "".join(code[1:] for _, code in NUMPY_FIELDS))

SELECTABLE: dict[str, tuple[str, ...]] = {
    "min": ("min",),
    "max": ("max",),
    "absmax": ("min", "max"),
    **{name: (name,) for name in (*FIGURES, *COUNTS)},
}
"""What rules and commands can ask for: one field, or the largest magnitude among several."""


class HealthyRange(NamedTuple):
    """What a rule expects of one slot, in a form that a kernel can check."""

    fields: tuple[str, ...]
    """One field, or several of which the largest magnitude counts."""
    low: float
    high: float


def unmeasured(numel: int) -> bytes:
    """For a tensor whose values cannot be read: its row holds dtype, shape and size alone."""
    return Summary(numel).pack()

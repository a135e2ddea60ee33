"""The statistics of one tensor, packed as adapters/native/statistics.h writes them."""

import math
import struct
from typing import NamedTuple

MEASURED = 1
HAS_CHECKSUM = 2

_CODES = "qqqqdddddII"
LAYOUT = struct.Struct("<" + _CODES)


class Summary(NamedTuple):
    """`min` to `l2` cover the finite values, and are NaN when there are none."""

    numel: int
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    min: float = math.nan
    max: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    l2: float = math.nan
    checksum: int = 0
    flags: int = 0

    def pack(self) -> bytes:
        return LAYOUT.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> "Summary":
        return cls._make(LAYOUT.unpack(packed))


NUMPY_FIELDS = [(name, "<" + code) for name, code in zip(Summary._fields, _CODES, strict=True)]


def unmeasured(numel: int) -> bytes:
    """For a tensor whose values cannot be read: its row holds dtype, shape and size alone."""
    return Summary(numel).pack()

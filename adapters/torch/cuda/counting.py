"""The part of the Triton kernel that adds elements to a histogram's cells.

`tl.histogram` takes time in proportion to its bins, so a block counts only a window of neighbouring
cells, which follows its largest values. The few elements outside go straight to memory. Counts are
integers, so the order of the atomic additions does not show.

A rank orders the cells by magnitude. For an integer it is the cell; for a float, twice the level of
its power of two, plus one if it is negative. `base` is the window's lowest rank.
"""

import triton
import triton.language as tl

from debug_agent.protos import histogram

WINDOW = tl.constexpr(64)
SPARE = tl.constexpr(63)
"""The window's last bin takes the elements that it does not count."""
HEADROOM, SLACK = tl.constexpr(6), tl.constexpr(24)
"""A window ends so far above the largest rank, and stays until that has fallen by `SLACK`."""
VALUES = tl.constexpr(histogram.VALUES)
NEGATIVE = tl.constexpr(histogram.FLOAT_CELLS // 2)


@triton.jit
def is_by_value(pointer: tl.tensor, byte_values: tl.tensor) -> tl.tensor:
    """Types of one byte are all loaded as uint8. In no float8 does the byte 1 stand for 1."""
    element: tl.constexpr = pointer.dtype.element_ty
    if element.primitive_bitwidth == 8:
        by_value = tl.load(byte_values + 1).to(tl.int32) == 1
    else:
        by_value = tl.full([], element.is_int(), tl.int1)
    return by_value


@triton.jit
def add(
    cells: tl.tensor,
    by_value: tl.tensor,
    window: tl.tensor,
    base: tl.tensor,
    x: tl.tensor,
    inside: tl.tensor,
) -> tl.tuple:
    """Counts those of the float32 `x` that are `inside`. Returns the new window and base."""
    if cells != 0:
        bits = x.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        of_float = ((size - 1) >> 23) * 2 + (bits < 0).to(tl.int32)
        of_value = tl.where(x > -1, tl.minimum(x, VALUES), -1.0).to(tl.int32) + 1
        counts = inside & (by_value | ((size != 0) & (size < 0x7F800000)))
        rank = tl.where(counts, tl.where(by_value, of_value, of_float), -1)
        top = tl.max(rank)
        wanted = tl.maximum(top + HEADROOM - SPARE + 1, 0)
        if (top >= base + SPARE) | ((top >= 0) & (wanted + SLACK < base)):
            flush(cells, by_value, window, base)
            window, base = window - window, wanted
        window += tl.histogram(tl.where(rank >= base, rank - base, SPARE), WINDOW).to(tl.int32)
        ones = tl.full(x.shape, 1, tl.int64)
        at = _address(cells, by_value, rank)
        tl.atomic_add(at, ones, mask=counts & (rank < base), sem="relaxed")
    return window, base


@triton.jit
def flush(cells: tl.tensor, by_value: tl.tensor, window: tl.tensor, base: tl.tensor) -> None:
    bins = tl.arange(0, WINDOW)
    at, used = _address(cells, by_value, base + bins), (window != 0) & (bins != SPARE)
    tl.atomic_add(at, window.to(tl.int64), mask=used, sem="relaxed")


@triton.jit
def _address(cells: tl.tensor, by_value: tl.tensor, rank: tl.tensor) -> tl.tensor:
    cell = tl.where(by_value, rank, (rank >> 1) + (rank & 1) * NEGATIVE)
    return cells.to(tl.pointer_type(tl.int64)) + cell

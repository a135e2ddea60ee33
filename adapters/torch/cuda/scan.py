"""The part of the Triton kernel that reduces a range of elements to counts, extremes and moments.

A result is (finite, nan, zeros, checksum, min, max, mean, m2), where m2 is the sum of squared
distances from the mean. `sizes` and `strides` are those of a `Source`. `is_large` says that an
index may not fit into 32 bits. With `may_count`, the elements are also added to the histogram at
the address `cells`, unless that is 0.
"""

import triton
import triton.language as tl

from debug_agent.adapters.torch.cuda.counting import WINDOW, add, flush, is_by_value

LANES = tl.constexpr(2048)
LOADS = tl.constexpr(4)
TILE = tl.constexpr(4 * 2048)
"""How many elements a block loads at once."""
CAREFUL_LANES = tl.constexpr(512)
INF = tl.constexpr(float("inf"))


@triton.jit
def scan(
    pointer: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    byte_values: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    checksum: tl.tensor,
    cells: tl.tensor,
    may_count: tl.constexpr,
    is_large: tl.constexpr,
) -> tl.tuple:
    """Sums whole tiles in float32, and reads the range again in float64 if that is too inexact.

    That happens if the range holds NaN or inf, if its squares leave float32's range, or if its
    values are crowded far from zero.
    """
    element: tl.constexpr = pointer.dtype.element_ty
    nan, finite = end - end, end - start
    zeros, hashed = nan, nan
    low = nan.to(tl.float64)
    high, mean, m2 = low, low, low
    is_exact = nan != 0
    if element.is_floating() or element.primitive_bitwidth <= 16:  # noqa: SIM102  (at compile time)
        if (end - start) % TILE == 0:
            if checksum:
                zeros, hashed, low, high, total, squares = _sums(
                    pointer,
                    sizes,
                    strides,
                    byte_values,
                    start,
                    end,
                    cells,
                    may_count,
                    is_large,
                    True,
                )
            else:
                zeros, hashed, low, high, total, squares = _sums(
                    pointer,
                    sizes,
                    strides,
                    byte_values,
                    start,
                    end,
                    cells,
                    may_count,
                    is_large,
                    False,
                )
            cells -= cells  # so that a second reading does not count again
            mean = tl.where(low == high, low, total / finite.to(tl.float64))
            m2 = tl.where(low == high, m2, squares - total * mean)
            is_dtensor = (tl.maximum(-low, high) > 2.0**-40) & (m2 * 16 > squares)
            is_exact = (squares < INF) & (is_dtensor | (low == high))
    if is_exact == 0:
        finite, nan, zeros, hashed, low, high, mean, m2 = _careful(
            pointer, sizes, strides, byte_values, start, end, cells, may_count, is_large
        )
    return finite, nan, zeros, hashed, low, high, mean, m2


@triton.jit
def merge(counts: tl.tensor, means: tl.tensor, m2s: tl.tensor) -> tl.tuple:
    """The count, mean and m2 of several parts together."""
    count, weights = tl.sum(counts), counts.to(tl.float64)
    mean = tl.sum(weights * means) / tl.maximum(count, 1).to(tl.float64)
    return count, mean, tl.sum(m2s + weights * (means - mean) * (means - mean))


@triton.jit
def _sums(
    pointer: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    byte_values: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    cells: tl.tensor,
    may_count: tl.constexpr,
    is_large: tl.constexpr,
    checksum: tl.constexpr,
) -> tl.tuple:
    total, squares = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    low, high = tl.full([LANES], INF, tl.float32), tl.full([LANES], -INF, tl.float32)
    zeros, hashed = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.uint32)
    tile, last = start // TILE, end // TILE
    if may_count:
        window, base = tl.zeros([WINDOW], tl.int32), tl.zeros([], tl.int32)
        by_value = is_by_value(pointer, byte_values)
    while tile < last:
        for load in tl.static_range(LOADS):
            index = tile * TILE + (load * LANES + tl.arange(0, LANES))
            at = pointer + _offset(index, sizes, strides, is_large)
            if sizes is None:
                at = tl.max_contiguous(tl.multiple_of(at, 16), LANES)
            raw = tl.load(at)
            x = _value(raw, byte_values).to(tl.float32)
            total += x
            squares += x * x
            low, high = tl.minimum(low, x), tl.maximum(high, x)
            zeros += (x == 0).to(tl.int32)
            if checksum:
                hashed += _hash(raw, index)
            if may_count:
                window, base = add(cells, by_value, window, base, x, index >= 0)
        tile += 1
    if may_count:
        flush(cells, by_value, window, base)
    return (
        tl.sum(zeros.to(tl.int64)),
        tl.sum(hashed.to(tl.int64)),
        tl.min(low).to(tl.float64),
        tl.max(high).to(tl.float64),
        tl.sum(total.to(tl.float64)),
        tl.sum(squares.to(tl.float64)),
    )


@triton.jit
def _careful(
    pointer: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    byte_values: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    cells: tl.tensor,
    may_count: tl.constexpr,
    is_large: tl.constexpr,
) -> tl.tuple:
    """In float64. Each lane measures from its first finite value, so a small spread survives."""
    finite = tl.zeros([CAREFUL_LANES], tl.int32)
    nan, zeros, hashed = finite, finite, finite.to(tl.uint32)
    origin = finite.to(tl.float64)
    total, squares, low, high = origin, origin, origin + INF, origin - INF
    if may_count:
        window, base = tl.zeros([WINDOW], tl.int32), tl.zeros([], tl.int32)
        by_value = is_by_value(pointer, byte_values)
    while start < end:
        index = start + tl.arange(0, CAREFUL_LANES)
        inside = index < end
        raw = tl.load(pointer + _offset(index, sizes, strides, is_large), mask=inside)
        x = _value(raw, byte_values).to(tl.float64)
        counts = inside & (tl.abs(x) < INF)
        origin = tl.where(counts & (finite == 0), x, origin)
        distance = tl.where(counts, x, origin) - origin
        total += distance
        squares += distance * distance
        low, high = tl.where(counts & (x < low), x, low), tl.where(counts & (x > high), x, high)
        finite += counts.to(tl.int32)
        nan += (inside & ~(tl.abs(x) <= INF)).to(tl.int32)
        zeros += (inside & (x == 0)).to(tl.int32)
        hashed += _hash(raw, index) * inside.to(tl.uint32)
        if may_count:
            own = _value(raw, byte_values).to(tl.float32)
            window, base = add(cells, by_value, window, base, own, inside)
        start += CAREFUL_LANES
    if may_count:
        flush(cells, by_value, window, base)
    shift = total / tl.maximum(finite, 1).to(tl.float64)
    count, mean, m2 = merge(finite.to(tl.int64), origin + shift, squares - total * shift)
    return (
        count,
        tl.sum(nan.to(tl.int64)),
        tl.sum(zeros.to(tl.int64)),
        tl.sum(hashed.to(tl.int64)),
        tl.min(low),
        tl.max(high),
        mean,
        m2,
    )


@triton.jit
def _offset(
    index: tl.tensor, sizes: tl.tuple, strides: tl.tuple, is_large: tl.constexpr
) -> tl.tensor:
    offset = index
    if sizes is not None:
        rest = index if is_large else index.to(tl.int32)  # a GPU divides 64-bit numbers slowly
        offset = tl.zeros(index.shape, tl.int64)
        for axis in tl.static_range(len(sizes) - 1):
            offset += (rest % sizes[axis]).to(tl.int64) * strides[axis]
            rest = rest // sizes[axis]
        offset += rest.to(tl.int64) * strides[len(sizes) - 1]
    return offset


@triton.jit
def _value(raw: tl.tensor, byte_values: tl.tensor) -> tl.tensor:
    """Types of one byte are looked up in a table, since a GPU knows only some kinds of float8."""
    if raw.dtype.primitive_bitwidth == 8:
        value = tl.load(byte_values + raw.to(tl.int32))
    elif raw.dtype.is_bf16():
        value = (raw.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        value = raw
    return value


@triton.jit
def _hash(raw: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Each element's share of the checksum that docs/store.md defines."""
    if raw.dtype.primitive_bitwidth == 64:
        hashed = _mix(raw, 2 * index + 1) + _mix(raw >> 32, 2 * index + 2)
    elif raw.dtype.primitive_bitwidth == 32:
        hashed = _mix(raw.to(tl.uint32, bitcast=True), index + 1)
    elif raw.dtype.primitive_bitwidth == 16:
        hashed = _mix(raw.to(tl.uint16, bitcast=True), index + 1)
    else:
        hashed = _mix(raw, index + 1)
    return hashed


@triton.jit
def _mix(word: tl.tensor, position: tl.tensor) -> tl.tensor:
    h = word.to(tl.uint32) + position.to(tl.uint32) * 0x9E3779B9
    h = (h ^ (h >> 16)) * 0x85EBCA6B
    h = (h ^ (h >> 13)) * 0xC2B2AE35
    return h ^ (h >> 16)

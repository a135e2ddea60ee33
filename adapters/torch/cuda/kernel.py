"""The Triton kernel's three entry points. memory.py describes what they write.

Thread blocks scan fixed ranges and leave their results in the stream's scratch. Whichever finishes
last merges them in order, so one launch is enough and the answer never depends on timing. Memory is
passed as addresses, and numbers are not specialized on, so that few variants are compiled.
"""

import triton
import triton.language as tl

from debug_agent.adapters.torch.cuda import memory
from debug_agent.adapters.torch.cuda.scan import INF, TILE, merge, scan
from debug_agent.protos import summary

RING_ROWS = tl.constexpr(memory.RING_ROWS)
ROW_WORDS = tl.constexpr(memory.ROW_WORDS)
POSITION_WORD = tl.constexpr(memory.POSITION_WORD)
OUTCOME_WORD = tl.constexpr(memory.OUTCOME_WORD)
NO_ROOM = tl.constexpr(memory.NO_ROOM)
NOT_READ = tl.constexpr(memory.NOT_READ)
MAX_PROGRAMS = tl.constexpr(memory.MAX_PROGRAMS)
MAX_TENSORS = tl.constexpr(memory.MAX_TENSORS)
PART_WORDS = tl.constexpr(memory.PART_WORDS)
PARTS_AT = tl.constexpr(memory.PARTS_AT)
ARENA_HEADER_BYTES = tl.constexpr(memory.ARENA_HEADER_BYTES)
GATE_OPEN = tl.constexpr(memory.GATE_OPEN)
GATE_CHECKSUM = tl.constexpr(memory.GATE_CHECKSUM)
GATE_BITS = tl.constexpr(memory.GATE_BITS)
GATE_HISTOGRAM_AT = tl.constexpr(memory.GATE_HISTOGRAM_AT)
HISTOGRAM_ROWS = tl.constexpr(memory.HISTOGRAM_ROWS)
HISTOGRAM_WORDS = tl.constexpr(memory.HISTOGRAM_WORDS)
MEASURED = tl.constexpr(summary.MEASURED)
HAS_CHECKSUM = tl.constexpr(summary.HAS_CHECKSUM)
COPY_BYTES = tl.constexpr(4096)

_SHARED = ["byte_values", "scratch", "ring", "histograms", "first_histogram"]
_TENSOR = ["address", "numel"]
_WATCH = ["arena", "arena_bytes", "masks", "low_0", "high_0", "low_1", "high_1", "own_bytes"]
_CAUSES = [f"{name}_{n}" for name in ("cause", "bytes") for n in range(3)]


@triton.jit(
    do_not_specialize=[
        *_SHARED, *_TENSOR, "position", "checksum", "step", "needs_alarm", *_WATCH, *_CAUSES
    ]
)  # fmt: skip
def measure(
    address: tl.int64,
    numel: tl.int64,
    sizes: tl.tuple,
    strides: tl.tuple,
    byte_values: tl.int64,
    scratch: tl.int64,
    ring: tl.int64,
    position: tl.int64,
    checksum: tl.int64,
    step: tl.int64,
    needs_alarm: tl.int64,
    arena: tl.int64,
    arena_bytes: tl.int64,
    masks: tl.int64,
    low_0: tl.int64,
    high_0: tl.int64,
    low_1: tl.int64,
    high_1: tl.int64,
    own_bytes: tl.int64,
    cause_0: tl.int64,
    bytes_0: tl.int64,
    cause_1: tl.int64,
    bytes_1: tl.int64,
    cause_2: tl.int64,
    bytes_2: tl.int64,
    histograms: tl.int64,
    first_histogram: tl.int64,
    may_count: tl.constexpr,
    element: tl.constexpr,
    is_large: tl.constexpr,
) -> None:
    """Measures one tensor. If its statistics leave either healthy range, the tensor and up to three
    causes (its site's inputs and weights) are copied into the arena.

    Such a tensor, or one with NaN or inf, raises the alarm: it writes `step` into the first word of
    the stream's scratch. With `needs_alarm`, the tensor is only read if the alarm is raised.
    """
    alarm, row = _words(scratch), _row(ring, position)
    if (needs_alarm != 0) & (tl.load(alarm) != step):
        tl.store(row + POSITION_WORD, position.to(tl.int64) + 1)
        tl.store(row + OUTCOME_WORD, NOT_READ)
    else:
        program, programs = tl.program_id(0), tl.num_programs(0)
        pointer, numel, wanted = _pointer(address, element), numel.to(tl.int64), checksum != 0
        counter, parts = alarm + 2, alarm + PARTS_AT
        cells = _cells(histograms, first_histogram, 1)
        if _scan_part(
            pointer, numel, sizes, strides, byte_values, wanted, cells, may_count, is_large,
            program, programs, counter, parts,
        ):  # fmt: skip
            fields = _finish(row, position, numel, wanted, programs, parts)
            is_bad = _is_outside(fields, masks & 0xFFFF, low_0, high_0)
            is_bad = is_bad | _is_outside(fields, masks >> 16, low_1, high_1)
            if is_bad | (_field(fields, 1) + _field(fields, 2) > 0):
                tl.store(alarm, step.to(tl.int64))
            if is_bad:
                size = own_bytes.to(tl.int64) + bytes_0 + bytes_1 + bytes_2
                at = _reserve(arena, arena_bytes, step, size)
                tl.store(row + OUTCOME_WORD, at)
                if at > 0:
                    to = _copy(address, _pointer(arena, tl.uint8) + at, own_bytes)
                    _copy(cause_2, _copy(cause_1, _copy(cause_0, to, bytes_0), bytes_1), bytes_2)


@triton.jit(do_not_specialize=[*_SHARED, *_TENSOR, "first_row", "gate"])
def measure_captured(
    address: tl.int64,
    numel: tl.int64,
    sizes: tl.tuple,
    strides: tl.tuple,
    byte_values: tl.int64,
    scratch: tl.int64,
    ring: tl.int64,
    first_row: tl.int64,
    gate: tl.int64,
    histograms: tl.int64,
    first_histogram: tl.int64,
    may_count: tl.constexpr,
    element: tl.constexpr,
    is_large: tl.constexpr,
) -> None:
    """One tensor in a CUDA graph. Arguments are frozen, so its rows and gate are in memory."""
    word = tl.load(_words(gate))
    if (word & GATE_OPEN) != 0:
        program, programs = tl.program_id(0), tl.num_programs(0)
        pointer, numel = _pointer(address, element), numel.to(tl.int64)
        wanted = (word & GATE_CHECKSUM) != 0
        counter, parts = _words(scratch) + 2, _words(scratch) + PARTS_AT
        cells = _cells(histograms, tl.load(_words(first_row) + 1), word >> GATE_HISTOGRAM_AT)
        if _scan_part(
            pointer, numel, sizes, strides, byte_values, wanted, cells, may_count, is_large,
            program, programs, counter, parts,
        ):  # fmt: skip
            position = tl.load(_words(first_row)) + (word.to(tl.int32) >> GATE_BITS)
            _finish(_row(ring, position), position, numel, wanted, programs, parts)


@triton.jit(
    do_not_specialize=[*_SHARED, "table", "position", "step", "arena", "arena_bytes"]
)  # fmt: skip
def measure_many(
    table: tl.int64,
    byte_values: tl.int64,
    scratch: tl.int64,
    ring: tl.int64,
    position: tl.int64,
    step: tl.int64,
    arena: tl.int64,
    arena_bytes: tl.int64,
    histograms: tl.int64,
    first_histogram: tl.int64,
    may_count: tl.constexpr,
    element: tl.constexpr,
) -> None:
    """Dense, aligned tensors of one type. `table` has a column for each, and these rows: the end of
    its blocks, their number, and then as for `measure`, address, numel, checksum and the ranges;
    last, its histogram's number."""
    ends = tl.load(_words(table) + tl.arange(0, MAX_TENSORS))
    index = tl.sum((ends <= tl.program_id(0)).to(tl.int32))
    column = _words(table) + index
    programs = tl.load(column + MAX_TENSORS)
    first = tl.load(column) - programs
    address, numel = tl.load(column + 2 * MAX_TENSORS), tl.load(column + 3 * MAX_TENSORS)
    pointer = _pointer(address, element)
    wanted = tl.load(column + 4 * MAX_TENSORS) != 0
    counter, parts = _words(scratch) + 2 + index, _words(scratch) + PARTS_AT + first * PART_WORDS
    cells = _cells(histograms, first_histogram, tl.load(column + 10 * MAX_TENSORS))
    if _scan_part(
        pointer, numel, None, None, byte_values, wanted, cells, may_count, False,
        tl.program_id(0) - first, programs, counter, parts,
    ):  # fmt: skip
        own = position.to(tl.int64) + index
        row, masks = _row(ring, own), tl.load(column + 5 * MAX_TENSORS)
        fields = _finish(row, own, numel, wanted, programs, parts)
        low_0, high_0 = tl.load(column + 6 * MAX_TENSORS), tl.load(column + 7 * MAX_TENSORS)
        low_1, high_1 = tl.load(column + 8 * MAX_TENSORS), tl.load(column + 9 * MAX_TENSORS)
        is_bad = _is_outside(fields, masks & 0xFFFF, low_0, high_0)
        if is_bad | _is_outside(fields, masks >> 16, low_1, high_1):
            size = numel * (element.primitive_bitwidth // 8)
            at = _reserve(arena, arena_bytes, step, size)
            tl.store(row + OUTCOME_WORD, at)
            if at > 0:
                _copy(address, _pointer(arena, tl.uint8) + at, size)


@triton.jit
def _scan_part(
    pointer: tl.tensor,
    numel: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    byte_values: tl.tensor,
    checksum: tl.tensor,
    cells: tl.tensor,
    may_count: tl.constexpr,
    is_large: tl.constexpr,
    program: tl.tensor,
    programs: tl.tensor,
    counter: tl.tensor,
    parts: tl.tensor,
) -> tl.tensor:
    """Scans this block's range, and returns whether all other blocks have finished theirs."""
    tiles = numel // TILE
    sharing = programs - (numel % TILE != 0).to(tl.int64)  # a partial tile has a block to itself
    start = tiles * program // tl.maximum(sharing, 1) * TILE
    end = tl.where(program < sharing, tiles * (program + 1) // tl.maximum(sharing, 1) * TILE, numel)
    finite, nan, zeros, hashed, low, high, mean, m2 = scan(
        pointer, sizes, strides, _pointer(byte_values, tl.float32), start, end, checksum,
        cells, may_count, is_large,
    )  # fmt: skip
    part = parts + program * PART_WORDS
    tl.store(part, finite)
    tl.store(part + 1, nan)
    tl.store(part + 2, zeros)
    tl.store(part + 3, hashed)
    tl.store(part + 4, low.to(tl.int64, bitcast=True))
    tl.store(part + 5, high.to(tl.int64, bitcast=True))
    tl.store(part + 6, mean.to(tl.int64, bitcast=True))
    tl.store(part + 7, m2.to(tl.int64, bitcast=True))
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    if is_last:
        tl.store(counter, 0)  # for the stream's next launch
    return is_last


@triton.jit
def _finish(
    row: tl.tensor,
    position: tl.tensor,
    numel: tl.tensor,
    checksum: tl.tensor,
    programs: tl.tensor,
    parts: tl.tensor,
) -> tl.tensor:
    """Merges the blocks' results into a row. Returns its first nine fields, as float64."""
    used = tl.arange(0, MAX_PROGRAMS) < programs
    part = parts + tl.arange(0, MAX_PROGRAMS) * PART_WORDS
    nan, zeros = tl.sum(_read(part + 1, used)), tl.sum(_read(part + 2, used))
    hashed = tl.sum(_read(part + 3, used)) & 0xFFFFFFFF
    low = tl.min(tl.where(used, _as_float(_read(part + 4, used)), INF))
    high = tl.max(tl.where(used, _as_float(_read(part + 5, used)), -INF))
    finite, mean, m2 = merge(
        _read(part, used), _as_float(_read(part + 6, used)), _as_float(_read(part + 7, used))
    )
    count = tl.maximum(finite, 1).to(tl.float64)
    mean = tl.minimum(tl.maximum(mean, low), high)
    m2 = tl.where(low < high, tl.maximum(m2, 0.0), 0.0)
    std, l2 = tl.sqrt(m2 / count), tl.sqrt(m2 + mean * mean * count)

    at = tl.arange(0, ROW_WORDS)
    figures = tl.where(at == 4, low, tl.where(at == 5, high, tl.where(at == 6, mean, std)))
    figures = tl.where(at == 8, l2, figures).to(tl.int64, bitcast=True)
    figures = tl.where(finite > 0, figures, 0x7FF8000000000000)  # NaN
    counts = tl.where(at == 0, numel, tl.where(at == 1, nan, numel - finite - nan))
    counts = tl.where(at == 3, zeros, counts)
    flags = tl.where(checksum, hashed + (HAS_CHECKSUM << 32), 0) + (MEASURED << 32)
    words = tl.where(at < 4, counts, tl.where(at < 9, figures, tl.where(at == 9, flags, 0)))
    tl.store(row + at, tl.where(at == POSITION_WORD, position.to(tl.int64) + 1, words))
    tl.debug_barrier()  # the caller may store the row's outcome, from another thread
    return tl.where(at < 4, counts.to(tl.float64), _as_float(figures))


@triton.jit
def _is_outside(fields: tl.tensor, mask: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """As `Columns.values`: one field, or the largest magnitude among those in `mask`."""
    chosen = ((mask >> tl.arange(0, ROW_WORDS)) & 1) != 0
    own = tl.where(chosen, fields, 0.0)
    value = tl.where((mask & (mask - 1)) == 0, tl.sum(own), tl.max(tl.abs(own)))
    return (mask != 0) & ((value < _as_float(low)) | (value > _as_float(high)))


@triton.jit
def _reserve(
    arena: tl.tensor, arena_bytes: tl.tensor, step: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """An offset in the arena, NO_ROOM, or 0 while the host has yet to read an earlier step's."""
    own = (step % (1 << 30) + 1).to(tl.int32)  # Triton 3.5 miscompiles this swap on 64 bits
    owner, at = tl.atomic_cas(_pointer(arena, tl.int32), own - own, own), size - size
    if (owner == 0) | (owner == own):
        at = tl.atomic_add(_words(arena) + 1, size) + ARENA_HEADER_BYTES
        at = tl.where(at + size <= arena_bytes, at, NO_ROOM)
    return at


@triton.jit
def _copy(address: tl.tensor, to: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Returns where the copy ends. One block does it all, slowly, since it is seldom needed."""
    size = size.to(tl.int64)
    done = size - size
    while done < size:
        at = done + tl.arange(0, COPY_BYTES)
        tl.store(to + at, tl.load(_pointer(address, tl.uint8) + at, mask=at < size), mask=at < size)
        done += COPY_BYTES
    return to + size


@triton.jit
def _field(fields: tl.tensor, number: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, ROW_WORDS) == number, fields, 0.0))


@triton.jit
def _read(pointers: tl.tensor, used: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=used, other=0, volatile=True)  # other blocks wrote these


@triton.jit
def _row(ring: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _words(ring) + position % RING_ROWS * ROW_WORDS


@triton.jit
def _cells(histograms: tl.tensor, first: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The address of the launch's histogram with this number, from 1; or 0 for none."""
    row = (first.to(tl.int64) + number - 1) % HISTOGRAM_ROWS
    return (histograms + row * HISTOGRAM_WORDS * 8) * (number != 0)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _words(address: tl.tensor) -> tl.tensor:
    return _pointer(address, tl.int64)


@triton.jit
def _pointer(address: tl.tensor, element: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(element))

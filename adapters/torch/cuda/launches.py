"""Launches the kernel on the current stream. Importing this imports Triton."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from debug_agent.adapters.torch.cuda import kernel, memory
from debug_agent.adapters.torch.cuda.keeping import NOTHING, Keep
from debug_agent.adapters.torch.cuda.scan import TILE
from debug_agent.adapters.torch.cuda.sources import BYTE_DTYPES, ELEMENTS, Source

WARPS = 8
TILES_ALONE, TILES_AMONG_MANY = 2, 16
"""The least work for a thread block. Among many tensors there are blocks enough to fill a GPU."""


class Addresses(NamedTuple):
    byte_values: int
    scratch: int
    ring: int
    histograms: tuple[int, int] | None = None
    """The histograms' ring, and the position of the launch's first. With None, the kernel is
    compiled without the histogram code."""

    def for_dtype(self, dtype: torch.dtype) -> tuple[int, int, int]:
        table = BYTE_DTYPES.index(dtype) if dtype.itemsize == 1 else 0
        return self.byte_values + table * 256 * 4, self.scratch, self.ring


def programs(numel: int, least_tiles: int) -> int:
    tiles, rest = divmod(numel, int(TILE.value))
    return min(-(-tiles // least_tiles), memory.MAX_PROGRAMS - 1) + bool(rest)


def measure(
    source: Source,
    at: Addresses,
    position: int,
    step: int,
    checksum: bool,
    needs_alarm: bool,
    keep: Keep | None,
) -> None:
    watch = NOTHING if keep is None else (*keep.arena.extent, *keep.ranges, *keep.sources)
    _launch(kernel.measure, source, at, position, int(checksum), step, int(needs_alarm), *watch)


def measure_captured(source: Source, at: Addresses, first_row: int, gate: int) -> None:
    _launch(kernel.measure_captured, source, at, first_row, gate)


def table_of(
    requests: Sequence[tuple[Source, bool, Keep | None]], histograms: Sequence[int] = ()
) -> Tensor:
    """For `measure_many`, on the host. `histograms` are from `histogram_numbers`."""
    columns, end = [], 0
    for (source, checksum, keep), number in zip(
        requests, histograms or [0] * len(requests), strict=True
    ):
        end += (own := programs(source.numel, TILES_AMONG_MANY))
        ranges = (0,) * 5 if keep is None else keep.ranges
        columns.append((end, own, source.address, source.numel, checksum, *ranges, number))
    unused = [(end, *[0] * 10)] * (memory.MAX_TENSORS - len(columns))
    return torch.tensor(columns + unused, dtype=torch.int64).T.contiguous()


def measure_many(
    table: Tensor,
    blocks: int,
    dtype: torch.dtype,
    at: Addresses,
    position: int,
    step: int,
    arena: tuple[int, int],
) -> None:
    arguments = table.data_ptr(), *at.for_dtype(dtype), position, step, *arena, *_histograms(at)
    kernel.measure_many[blocks,](*arguments, getattr(tl, ELEMENTS[dtype]), num_warps=WARPS)


def _launch(entry: Any, source: Source, at: Addresses, *arguments: int) -> None:
    address, numel, dtype, sizes, strides = source
    variant = getattr(tl, ELEMENTS[dtype]), sizes is not None and numel >= 1 << 30
    tensor = address, numel, sizes, strides
    entry[programs(numel, TILES_ALONE),](
        *tensor, *at.for_dtype(dtype), *arguments, *_histograms(at), *variant, num_warps=WARPS
    )


def _histograms(at: Addresses) -> tuple[int, int, bool]:
    return *(at.histograms or (0, 0)), at.histograms is not None

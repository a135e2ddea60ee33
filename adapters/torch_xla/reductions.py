"""A tensor's statistics as one lazy op. Tracing the same with PyTorch's ops would take fifty."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch_xla.core import xla_builder

from debug_agent.adapters.sdk import portable
from debug_agent.adapters.torch_xla import compat
from debug_agent.adapters.torch_xla.arrays import Array, Space

NAMESPACE = "debug_agent"
_WORD_BYTES = {"f64": 8, "s64": 8, "u64": 8, "f32": 4, "s32": 4, "u32": 4}
_HALF_WORDS = ("f16", "bf16", "s16", "u16")


def statistics(
    tensor: Tensor, checksum: bool, histogram: bool, tiles: Sequence[int] = ()
) -> list[Tensor]:
    """The integers and the floats of `portable.reduce` for a non-empty tensor, then a histogram.

    With `tiles`, the number of equal parts along each dimension, the results have a leading
    dimension for each that is split, and no value depends on more than one part.
    """
    # The device's type, which is not always the tensor's: a TPU holds float64 as float32.
    shape = xla_builder.tensor_shape(tensor)
    computation = _computation(shape.dtype, tuple(shape.sizes), checksum, histogram, tuple(tiles))
    return compat.apply_computation(f"{NAMESPACE}::statistics", [tensor], computation)


def salt(device: str, number: int) -> Tensor:
    """A scalar that gives the graph which computes it a different hash for each `number`."""
    zero = torch.zeros((), dtype=torch.int32, device=device)
    return compat.apply_computation(f"{NAMESPACE}::mark", [zero], _salting(number))[0]


@lru_cache(maxsize=64)
def _salting(number: int) -> Any:
    def build(zero: Any) -> Any:
        return zero + Space(zero.builder(), (), ()).constant(number, torch.int32).op

    return xla_builder.create_computation(
        f"{NAMESPACE}_mark", build, [xla_builder.Shape.create("s32", ())]
    )


@lru_cache(maxsize=1024)
def _computation(
    dtype: str, sizes: tuple[int, ...], checksum: bool, histogram: bool, tiles: tuple[int, ...]
) -> Any:
    # The tensor is never flattened: that would make XLA gather a sharded one.
    shape: list[int] = []
    kept: list[int] = []
    for size, count in zip(sizes, tiles or [1] * len(sizes), strict=True):
        if count > 1:
            kept.append(len(shape))
            shape.append(count)
        shape.append(size // count)

    def build(whole: Any) -> Any:
        space = Space(whole.builder(), shape, kept)
        tiled = whole.reshape(shape) if kept else whole
        wide = dtype in _WORD_BYTES and dtype != "f32"
        values = space.cast(tiled, torch.float64 if wide else torch.float32)
        counts, floats = portable.reduce(space, values)
        if checksum:
            counts.append(_checksum(space, tiled, dtype))
        integers = space.stack([count.to(torch.int64) for count in counts])
        cells = [space.count(_cells(space, values, dtype), portable.CELLS)] if histogram else []
        return xla_builder.Op.tuple([integers, space.stack(floats), *cells])

    parameter = xla_builder.Shape.create(dtype, sizes)
    return xla_builder.create_computation(f"{NAMESPACE}_statistics", build, [parameter])


def _cells(space: Space, values: Array, dtype: str) -> Array:
    if "f" not in dtype:
        cells: Array = portable.value_cells(space, values)
    else:
        name, integer = ("s64", torch.int64) if dtype == "f64" else ("s32", torch.int32)
        cells = portable.float_cells(space, values, Array(space, values.op.bitcast(name), integer))
    return cells.to(torch.int32)


def _checksum(space: Space, tiled: Any, dtype: str) -> Any:
    places = space.positions()
    if _WORD_BYTES.get(dtype) == 8:
        bits = Array(space, tiled.bitcast("s64"), torch.int64)
        low = portable.checksum(space, bits.to(torch.int32), places * 2 + 1)
        return low + portable.checksum(space, (bits >> 32).to(torch.int32), places * 2 + 2)
    if dtype != "pred":
        narrow = "u16" if dtype in _HALF_WORDS else "u8"
        tiled = tiled.bitcast("s32" if dtype in _WORD_BYTES else narrow)
    return portable.checksum(space, space.cast(tiled, torch.int32), places + 1)

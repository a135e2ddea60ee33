"""Just enough of an array namespace for `core.portable` to write its statistics as HLO."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_xla.core import xla_builder

from debug_agent.adapters.torch_xla import compat

_NAMES = {
    torch.bool: "pred",
    torch.int32: "s32",
    torch.int64: "s64",
    torch.float32: "f32",
    torch.float64: "f64",
}


def _binary(apply: Callable[[Any, Any], Any], *, compares: bool = False) -> Any:
    def method(self: "Array", other: "Array | float") -> "Array":
        left, right = self.space.align(self, other)
        return Array(self.space, apply(left.op, right.op), torch.bool if compares else left.dtype)

    return method


class Array:
    """An XLA op with the shape of the whole tensor, or with one value for each tile."""

    def __init__(self, space: "Space", op: Any, dtype: torch.dtype) -> None:
        self.space, self.op, self.dtype = space, op, dtype

    __add__ = _binary(operator.add)
    __sub__ = _binary(operator.sub)
    __mul__ = _binary(operator.mul)
    __truediv__ = _binary(operator.truediv)
    __and__ = _binary(operator.and_)
    __xor__ = _binary(operator.xor)
    __rshift__ = _binary(compat.shift_right)
    __lt__ = _binary(operator.lt, compares=True)
    __gt__ = _binary(operator.gt, compares=True)
    __eq__ = _binary(operator.eq, compares=True)
    __ne__ = _binary(operator.ne, compares=True)

    def __neg__(self) -> "Array":
        return Array(self.space, -self.op, self.dtype)

    @property
    def shape(self) -> list[int]:
        return list(self.op.shape().sizes)

    def to(self, dtype: torch.dtype) -> "Array":
        return self.space.cast(self.op, dtype)


class Space:
    """The array namespace. Reductions are per tile: they keep the dimensions `kept` of `shape`."""

    def __init__(self, builder: Any, shape: Sequence[int], kept: Sequence[int]) -> None:
        self._builder = builder
        self._shape, self._kept = list(shape), list(kept)
        self._reduced = [dim for dim in range(len(shape)) if dim not in kept]

    def cast(self, op: Any, dtype: torch.dtype) -> Array:
        return Array(self, op.cast(_NAMES[dtype]), dtype)

    def constant(self, value: float, dtype: torch.dtype) -> Array:
        literal = torch.tensor(value, dtype=dtype, device="cpu")
        return Array(self, xla_builder.Op.constant(self._builder, literal), dtype)

    def align(self, first: Array, second: Array | float) -> tuple[Array, Array]:
        """Casts both operands to the dtype of `first`, and broadcasts them to the larger shape."""
        other = second if isinstance(second, Array) else self.constant(second, first.dtype)
        shape = max(first.shape, other.shape, key=len)
        return self._spread(first, shape), self._spread(other.to(first.dtype), shape)

    def positions(self) -> Array:
        """Each element's flat index in its tile, wrapped to 32 bits."""
        shape = xla_builder.Shape.create("s32", self._shape)
        total, stride = self._spread(self.constant(0, torch.int32), self._shape), 1
        for dim in reversed(self._reduced):
            index = Array(self, xla_builder.Op.iota(self._builder, shape, dim), torch.int32)
            total += index * ((stride + 2**31) % 2**32 - 2**31)
            stride *= self._shape[dim]
        return total

    def count(self, cells: Array, size: int) -> Any:
        """The op that holds, along a last dimension, how often each of `size` cells occurs."""
        # XLA keeps a scatter on each tile's device if it sees that the tile's index is an iota.
        shape = xla_builder.Shape.create("s32", [*self._shape, 1])
        tiles = [xla_builder.Op.iota(self._builder, shape, dim) for dim in self._kept]
        rank, axes = len(self._shape), list(range(len(tiles) + 1))
        indices = xla_builder.Op.concat_in_dim([*tiles, cells.op.reshape([*self._shape, 1])], rank)
        sizes = [*(self._shape[dim] for dim in self._kept), size]
        zeros = self._spread(self.constant(0, torch.int32), sizes).op
        scalar = xla_builder.Shape.create("s32", ())
        add = xla_builder.create_computation("add", operator.add, [scalar, scalar])
        return zeros.scatter(indices, self.ones_like(cells).op, add, [], axes, axes, rank)

    def stack(self, arrays: Sequence[Array]) -> Any:
        """The op that holds these results along a last dimension."""
        columns = [array.op.reshape([*array.shape, 1]) for array in arrays]
        return xla_builder.Op.concat_in_dim(columns, len(self._kept))

    def ones_like(self, x: Array) -> Array:
        return self._spread(self.constant(1, x.dtype), x.shape)

    def isnan(self, x: Array) -> Any:
        return x != x

    def isfinite(self, x: Array) -> Any:
        return (x > -math.inf) & (x < math.inf)

    def maximum(self, x: Array, y: Array) -> Array:
        x, y = self.align(x, y)
        return Array(self, x.op.max(y.op), x.dtype)

    def where(self, condition: Array, x: Array, y: Array | float) -> Array:
        x, y = self.align(x, y)
        return Array(self, condition.op.select(x.op, y.op), x.dtype)

    def sum(self, x: Array) -> Array:
        if x.dtype is torch.bool:
            x = x.to(torch.int32 if math.prod(self._shape) < 2**31 else torch.int64)
        return self._reduce(x, 0, lambda a, b: a + b)

    def min(self, x: Array) -> Array:
        return self._reduce(x, math.inf, lambda a, b: a.min(b))

    def max(self, x: Array) -> Array:
        return self._reduce(x, -math.inf, lambda a, b: a.max(b))

    def _reduce(self, x: Array, start: float, merge: Callable[[Any, Any], Any]) -> Array:
        reduced = x.op.reduce(self.constant(start, x.dtype).op, merge, self._reduced)
        return Array(self, reduced, x.dtype)

    def _spread(self, x: Array, shape: list[int]) -> Array:
        if x.shape == shape:
            return x
        return Array(self, x.op.broadcast_in_dim(shape, self._kept if x.shape else []), x.dtype)

"""A tensor as the kernel sees it: an address and a walk through memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from debug_agent.adapters.torch.measure.tensors import DTYPE_NAMES, KERNEL_CODES

ELEMENTS = {
    dtype: "uint8" if dtype.itemsize == 1 else DTYPE_NAMES[dtype]
    for dtype in KERNEL_CODES
    if dtype is not torch.float64  # whose squares would need rescaling
}
"""The Triton type in which each dtype that the kernel reads is loaded."""

BYTE_DTYPES = [dtype for dtype in ELEMENTS if dtype.itemsize == 1]


class Source(NamedTuple):
    address: int
    numel: int
    dtype: torch.dtype
    sizes: tuple[int, ...] | None
    strides: tuple[int, ...] | None
    """Innermost axis first. None if the elements lie one after another, from a multiple of 16."""

    @classmethod
    def of(cls, tensor: Tensor, in_order: bool) -> "Source":
        """Only a checksum needs the elements in order; otherwise they are read as they lie."""
        whole = tensor.data_ptr(), tensor.numel(), tensor.dtype
        dense = (None, None) if whole[0] % 16 == 0 else ((whole[1],), (1,))
        if tensor.is_contiguous():
            return cls(*whole, *dense)
        axes = [axis for axis in zip(tensor.stride(), tensor.shape, strict=True) if axis[1] > 1]
        sizes: list[int] = []
        strides: list[int] = []
        for stride, size in reversed(axes) if in_order else sorted(axes):
            if sizes and stride == strides[-1] * sizes[-1]:
                sizes[-1] *= size
            else:
                sizes.append(size)
                strides.append(stride)
        if strides == [1]:
            return cls(*whole, *dense)
        return cls(*whole, tuple(sizes), tuple(strides))


def is_readable(tensor: Tensor) -> bool:
    """For a tensor that `can_copy`."""
    return tensor.dtype in ELEMENTS and tensor.numel() > 0 and not tensor.is_neg()


def span_bytes(tensor: Tensor) -> int:
    """From a tensor's first element to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.nbytes
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in axes)) * tensor.itemsize


def byte_values() -> Tensor:
    """For each of `BYTE_DTYPES`, what its 256 bit patterns stand for."""
    bits = torch.arange(256, dtype=torch.uint8)
    return torch.stack(
        [(bits != 0 if dtype is torch.bool else bits.view(dtype)).float() for dtype in BYTE_DTYPES]
    )

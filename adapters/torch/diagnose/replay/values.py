"""Looks at the values of tensors in a bad step. On a device, each function waits for the result."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measure import tensors
from debug_agent.protos.summary import Summary

MAX_OPERANDS = 3


class Seen(NamedTuple):
    """What a row needs to know of a tensor."""

    dtype: str
    shape: tuple[int, ...]
    summary: bytes
    site: str = ""
    path: str = ""

    @property
    def has_nan(self) -> bool:
        return bool(Summary.unpack(self.summary).nan)


def seen_in(tensor: Tensor) -> Seen:
    """The summary is empty if the tensor cannot be read."""
    packed = Summary(0).pack()
    if _is_readable(tensor):
        with compat.unobserved():
            packed = tensors.summarize_host(tensor.cpu(), checksum=False)
    return Seen(tensors.DTYPE_NAMES[tensor.dtype], tensors.shape_of(tensor), packed)


def summary_of(tensor: Tensor) -> Summary:
    return Summary.unpack(seen_in(tensor).summary)


def is_bad(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() and _is_readable(tensor)):
        return False
    if tensor.is_cpu or tensor.itemsize == 1:
        summary = summary_of(tensor)
        return bool(summary.nan or summary.inf)
    with compat.unobserved():
        return not torch.isfinite(tensor).all().item()


def has_nan(tensor: Tensor) -> bool:
    return is_bad(tensor) and seen_in(tensor).has_nan


def describe(operands: Iterable[Tensor]) -> str:
    described = []
    for tensor in [x for x in operands if x.is_floating_point()][:MAX_OPERANDS]:
        found = summary_of(tensor)
        counts = zip((found.zeros, found.nan, found.inf), ("zero", "NaN", "inf"), strict=True)
        facts = [f"{count} {name}" for count, name in counts if count]
        if found.numel > found.nan + found.inf:
            facts.insert(0, f"from {found.min + 0:.3g} to {found.max + 0:.3g}")
        layout = f"{tensors.DTYPE_NAMES[tensor.dtype]}{list(tensor.shape)}"
        described.append(", ".join([layout, *facts]))
    return "; ".join(described)


def _is_readable(tensor: Tensor) -> bool:
    return (
        tensor.dtype in tensors.KERNEL_CODES
        and tensors.can_copy(tensor)
        and not tensors.is_xla(tensor)
    )

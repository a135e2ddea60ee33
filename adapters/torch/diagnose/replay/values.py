"""Looks at the values of host tensors, for the replay's answer."""

from collections.abc import Iterable

from torch import Tensor

from debug_agent.adapters.torch.measure import tensors
from debug_agent.protos.summary import Summary

MAX_OPERANDS = 3


def summary_of(tensor: Tensor) -> Summary:
    """An empty summary if the tensor cannot be read."""
    if tensor.is_cpu and tensor.dtype in tensors.KERNEL_CODES and tensors.can_copy(tensor):
        return Summary.unpack(tensors.summarize_host(tensor, checksum=False))
    return Summary(0)


def is_bad(summary: Summary) -> bool:
    return bool(summary.nan or summary.inf)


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

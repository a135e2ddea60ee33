"""Every private torch_xla API that we use. tests/adapters/torch_xla/test_compat.py pins each."""

import torch_xla
from torch import Tensor


def to_host(tensors: list[Tensor]) -> list[Tensor]:
    """One transfer for all, with the GIL released. It runs no graph for tensors already synced."""
    return list(torch_xla._XLAC._xla_get_cpu_tensors(tensors))


def is_runtime_up() -> bool:
    """Asking the runtime anything else would start it, and fix its settings too early."""
    return bool(torch_xla._XLAC._xla_runtime_is_initialized())

"""C++: the statistics kernel, which reads a dense host tensor once for every figure, the buffer
of readings that it writes into, and `Block`. `_kernel.pyi` documents them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from debug_agent.adapters.native._kernel import DTYPES, summarize
from debug_agent.protos.summary import unmeasured

__all__ = ["DTYPES", "summarize", "summarize_array"]


def summarize_array(
    array: NDArray[Any], checksum: bool = False, threads: int = 1, *, histogram: bool = False
) -> bytes:
    """A packed `Summary`; it holds the size alone for a dtype that the kernel does not read."""
    code = DTYPES.get(array.dtype.name)
    if code is None:
        return unmeasured(array.size)
    dense = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return summarize(dense.ctypes.data, dense.size, code, checksum, threads, histogram)

"""The C++ statistics kernel, which reads a dense host buffer once for every figure.
`summarize` takes an address; `summarize_array` takes a NumPy array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from debug_agent.adapters.native._kernel import DTYPES, summarize
from debug_agent.protos.summary import unmeasured

__all__ = ["DTYPES", "summarize", "summarize_array"]


def summarize_array(array: NDArray[Any], checksum: bool = False, threads: int = 1) -> bytes:
    """A packed `Summary`; it holds the size alone for a dtype that the kernel does not read."""
    code = DTYPES.get(array.dtype.name)
    if code is None:
        return unmeasured(array.size)
    dense = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return summarize(dense.ctypes.data, dense.size, code, checksum, threads)

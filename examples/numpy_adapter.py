"""A whole adapter: it makes `adapters.inspect` work on NumPy arrays. See docs/architecture.md."""

import numpy as np
from numpy.typing import NDArray

from debug_agent.adapters.sdk import ArrayAdapter, Layout, summarize_array


class NumpyAdapter(ArrayAdapter):
    tensor_types = (np.ndarray,)

    def describe(self, tensor: NDArray[np.generic]) -> Layout:
        return tensor.dtype.name, tensor.shape, None

    def summarize(self, tensor: NDArray[np.generic], checksum: bool) -> bytes:
        return summarize_array(tensor, checksum)

    def summarize_with_histogram(self, tensor: NDArray[np.generic], checksum: bool) -> bytes:
        return summarize_array(tensor, checksum, histogram=True)

    def copy(self, tensor: NDArray[np.generic]) -> NDArray[np.generic]:
        return tensor.copy(order="C")

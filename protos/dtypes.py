"""Looks up a dtype by its NumPy name, which is how dtypes are sent and stored."""

from typing import Any

import numpy as np


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Raises TypeError for a name that is not a plain numeric type."""
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (registers bfloat16 and the float8 types with NumPy)
    if name not in np.sctypeDict or np.dtype(name).kind in "OSUMm" or not np.dtype(name).itemsize:
        raise TypeError(f"NumPy has no numeric type named {name!r}")
    return np.dtype(name)

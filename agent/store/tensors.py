"""Dumps as safetensors files, each with one tensor named "value"."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from debug_agent.agent.store import checksums
from debug_agent.protos.dtypes import numpy_dtype

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def size_of(dtype: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * numpy_dtype(dtype).itemsize


def header(dtype: str, shape: Sequence[int], *, checksum: bool = False) -> bytes:
    """The safetensors header. We build it, since the library cannot write a tensor in chunks.

    A dtype that the format lacks is stored as bytes, with one more dimension. With `checksum`, the
    header holds a blank checksum, which the writer must fill in.
    """
    code, stored_shape = _CODES.get(dtype), list(shape)
    if code is None:
        code, stored_shape = "U8", [*shape, numpy_dtype(dtype).itemsize]
    entry = {"dtype": code, "shape": stored_shape, "data_offsets": [0, size_of(dtype, shape)]}
    metadata = {"dtype": dtype} | ({checksums.KEY: checksums.BLANK} if checksum else {})
    text = json.dumps({"__metadata__": metadata, "value": entry}).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def check(data: bytes) -> bool:
    """False for a file with no checksum. Raises ValueError for a damaged one."""
    end = 8 + int.from_bytes(data[:8], "little")
    try:
        stated = json.loads(data[8:end]).get("__metadata__", {}).get(checksums.KEY)
    except (ValueError, AttributeError, RecursionError):
        raise ValueError("its header cannot be read") from None
    return checksums.check(data, stated, slice(end))


def decode(data: bytes, dtype: str, shape: Sequence[int]) -> NDArray[Any]:
    """Raises ValueError for a damaged file."""
    check(data)
    try:
        ((_, tensor),) = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from None
    return np.frombuffer(tensor["data"], numpy_dtype(dtype)).reshape(shape)

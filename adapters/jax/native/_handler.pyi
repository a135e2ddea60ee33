import numpy as np
from numpy.typing import NDArray

RECORD: object
FINISH: object
"""Capsules for `jax.ffi.register_ffi_target`."""

_Reading = tuple[int, int, int, list[int], bytes | None, NDArray[np.uint8] | None]

def open(devices: int, max_readings: int, max_bytes: int, /) -> int:
    """The number of a new launch. The limits cover all launches that have not been taken."""

def wait(launch: int, seconds: float, /) -> bool:
    """Whether every device has reached the end of the program. It releases the GIL."""

def take(launch: int, /) -> tuple[list[_Reading], dict[int, int]]:
    """Closes a launch: its readings, and for each tap how many found no room."""

from typing import Any

RECORD: object
FINISH: object
"""Capsules for `jax.ffi.register_ffi_target`."""

def open(devices: int, max_readings: int, max_bytes: int, /) -> int:
    """The number of a new launch. The limits cover all launches that have not been taken."""

def wait(launch: int, seconds: float, /) -> bool:
    """Whether every device has reached the end of the program. It releases the GIL."""

def take(launch: int, /) -> tuple[Any, ...]:
    """Closes a launch, and returns the fields of a `receiver.LaunchReadings`."""

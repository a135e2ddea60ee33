"""How the core gets at TVM's tensors."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm_ffi import Array, DLDeviceType, Shape, Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.sdk import DTYPES, children
from debug_agent.protos.summary import unmeasured

UNREADABLE = "it is not a dense array of plain numbers"
WOULD_WAIT = "reading a tensor would wait for its device; remove `budget` to read it all the same"

Tensors = list[tuple[str, Any]]
"""Tensors, each with its path."""


def tensors_in(value: object, path: str = "") -> Tensors:
    """Like `trees.leaves`, but it also looks inside the arrays that hold a VM's tuples."""
    return [(path, value)] if isinstance(value, Tensor) else list(_nested(value, path))


def _nested(value: object, path: str) -> Iterator[tuple[str, Any]]:
    for key, child in enumerate(value) if isinstance(value, Array) else children(value):
        yield from tensors_in(child, f"{path}.{key}" if path else str(key))


def is_on_host(tensor: Any) -> bool:
    return bool(tensor.device.dlpack_device_type() == DLDeviceType.kDLCPU)


def is_readable(tensor: Any) -> bool:
    """False for packed and vector types, and for a strided view on a device."""
    return str(tensor.dtype) in DTYPES and (tensor.is_contiguous() or is_on_host(tensor))


def copy_to_host(tensor: Any) -> NDArray[Any]:
    """Blocks until the tensor's device has finished."""
    if not tensor.is_contiguous():
        return np.array(np.from_dlpack(tensor), order="C")
    array: NDArray[Any] = tensor.numpy()
    return array


class _Running(threading.local):
    causes: Sequence[sdk.Cause] = ()


class Measurer(sdk.TensorAccess):
    def __init__(self, recorder: sdk.Recorder, tensors: sdk.TensorRecorder) -> None:
        self.recorder = recorder
        self.has_waited = False
        """Whether a tensor has been copied from a device."""
        self.has_timed_a_dispatch = False
        self._tensors = tensors
        self._running = _Running()
        self._portable = sdk.switches.is_on(sdk.switches.PORTABLE)
        if not self._portable:
            self.host_reader = sdk.HostReader(Tensor, _locate, lambda: 1)

    def record(
        self,
        request: sdk.TensorRequest,
        site: sdk.Site,
        kind: str,
        path: str,
        call: int,
        tensor: Any,
        extras: tuple[Any, ...] = (),
        causes: Sequence[sdk.Cause] = (),
    ) -> None:
        """If a rule may later dump the tensor, its `causes` (the inputs) are kept with it."""
        if not is_on_host(tensor) and all(state.probe.budget for state in request.probes):
            sdk.explain_skip(request.probes, WOULD_WAIT)
            return
        self._running.causes = causes
        try:
            slot = site.slots[kind, path, "forward"]
            self._tensors.record(self, request, site, slot, call, tensor, extras)
        finally:
            self._running.causes = ()

    def is_on_device(self, tensor: Any) -> bool:
        return self._portable or not is_on_host(tensor)

    def describe(self, tensor: Any) -> sdk.Layout:
        return str(tensor.dtype), tuple(tensor.shape), None

    def summarize(self, tensor: Any, checksum: bool, histogram: bool = False) -> bytes:
        if not is_readable(tensor):
            return unmeasured(tensor.numel())
        if self._portable or (found := _locate(tensor, checksum)) is None:
            return sdk.summarize_array(self.copy(tensor), checksum, histogram=histogram)
        return sdk.summarize(found[0], tensor.numel(), found[1], checksum, 1, histogram)

    def summarize_with_histogram(self, tensor: Any, checksum: bool) -> bytes:
        return self.summarize(tensor, checksum, histogram=True)

    def copy(self, tensor: Any) -> NDArray[Any]:
        self.has_waited |= self.is_on_device(tensor)
        return copy_to_host(tensor)

    def why_no_copy(self, tensor: Any) -> str:
        return "" if is_readable(tensor) else UNREADABLE

    def size(self, tensor: Any, extras: tuple[Any, ...] = ()) -> int:
        return sum(int(t.numel() * t.dtype.itemsize) for _, t in tensors_in((tensor, *extras)))

    def copy_with(self, tensor: Any, extras: tuple[Any, ...]) -> sdk.Copied:
        return self.copy(tensor), tuple(map(_as_python, extras))

    def causes(self, seen: sdk.Observation) -> Sequence[sdk.Cause]:
        return self._running.causes


def _locate(tensor: Any, _in_order: bool) -> tuple[int, int, tuple[int, ...]] | None:
    if is_on_host(tensor) and tensor.is_contiguous() and str(tensor.dtype) in DTYPES:
        return tensor.data_ptr(), DTYPES[str(tensor.dtype)], tuple(tensor.shape)
    return None


def _as_python(extra: Any) -> Any:
    if isinstance(extra, Tensor):
        return copy_to_host(extra) if is_readable(extra) else None
    if isinstance(extra, Shape | Array):
        return tuple(map(_as_python, extra))
    return str(extra) if isinstance(extra, str) else extra

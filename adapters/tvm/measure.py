"""Carries out an order on TVM's tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm_ffi import Array, DLDeviceType, Shape, Tensor

from debug_agent.adapters.core import switches
from debug_agent.adapters.core.probes import Order
from debug_agent.adapters.core.recorder import Shot
from debug_agent.adapters.core.rows import Subject
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.core.trees import children
from debug_agent.adapters.native import DTYPES, summarize, summarize_array
from debug_agent.protos.summary import unmeasured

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
    """It waits for the tensor's device."""
    if not tensor.is_contiguous():
        return np.array(np.from_dlpack(tensor), order="C")
    array: NDArray[Any] = tensor.numpy()
    return array


class Measurer:
    def __init__(self, runtime: Runtime) -> None:
        self.has_waited = False
        """Whether a tensor has been copied from a device."""
        self._recorder = runtime.recorder
        self._judge = runtime.judge
        self._portable = switches.is_on(switches.PORTABLE)

    def tensor(
        self,
        order: Order,
        site: Site,
        kind: str,
        path: str,
        call: int,
        tensor: Any,
        extras: tuple[Any, ...] = (),
        causes: Sequence[tuple[Shot, Any]] = (),
    ) -> Shot:
        """If a rule may come to dump the tensor, its `causes` are held along with it."""
        recorder, dtype = self._recorder, str(tensor.dtype)
        subject = Subject(site.name, kind, path, "forward", dtype, tuple(tensor.shape))
        shot = recorder.shot(order, site, subject, call)
        if not is_readable(tensor):
            if order.needs_summary:
                recorder.summary(shot, unmeasured(tensor.numel()))
            if order.needs_value:
                recorder.lose_value(shot, f"{site.name} is not a dense array of plain numbers")
            return shot
        remote, copy = self._portable or not is_on_host(tensor), None
        self.has_waited |= remote
        if order.needs_summary:
            if remote or not tensor.is_contiguous():
                packed = summarize_array(copy := copy_to_host(tensor), order.checksum)
            else:
                address, numel = tensor.data_ptr(), tensor.numel()
                packed = summarize(address, numel, DTYPES[dtype], order.checksum, 1)
            if order.hold_bytes and self._judge.suspects(shot, packed):
                for suspect in [(shot, tensor), *causes]:
                    self._hold(order, *suspect)
            recorder.summary(shot, packed)
        if order.needs_value:
            self._keep(shot, tensor, copy, extras if order.call else ())
        return shot

    def _hold(self, order: Order, shot: Shot, tensor: Any) -> None:
        def copy() -> Callable[[], NDArray[Any]]:
            array = copy_to_host(tensor)  # now, since the VM reuses the buffer
            return lambda: array

        if is_readable(tensor):
            self._judge.hold(order, (shot.stamp, shot.subject, shot.call), _size(tensor), copy)

    def _keep(
        self, shot: Shot, tensor: Any, copy: NDArray[Any] | None, extras: tuple[Any, ...]
    ) -> None:
        size = _size(tensor) + sum(_size(extra) for _, extra in tensors_in(extras))
        if (lease := self._recorder.lease(shot, size)) is not None:
            array = copy_to_host(tensor) if copy is None else copy
            self._recorder.value(shot, array, lease, tuple(map(_as_python, extras)))


def _size(tensor: Any) -> int:
    return int(tensor.numel() * tensor.dtype.itemsize)


def _as_python(extra: Any) -> Any:
    if isinstance(extra, Tensor):
        return copy_to_host(extra) if is_readable(extra) else None
    if isinstance(extra, Shape | Array):
        return tuple(map(_as_python, extra))
    return str(extra) if isinstance(extra, str) else extra

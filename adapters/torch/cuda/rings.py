"""Chooses between the Triton kernel and array operations for each device, and says which runs."""

import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch.cuda import sources
from debug_agent.adapters.torch.cuda.keeping import Keep
from debug_agent.adapters.torch.cuda.promise import Promise
from debug_agent.adapters.torch.cuda.request import Request
from debug_agent.adapters.torch.measure.device import DeviceQueue
from debug_agent.adapters.torch.measure.streams import AllStreams

if TYPE_CHECKING:
    from debug_agent.adapters.torch.cuda.ring import Ring


class _ThreadState(threading.local):
    batch: "dict[Ring, list[tuple[Request, Tensor]]] | None" = None
    may_allocate = True


class Rings:
    def __init__(
        self, streams: AllStreams, arrays: DeviceQueue, reader: sdk.Worker, guard: sdk.Guard
    ) -> None:
        self._streams = streams
        self._arrays = arrays
        self._reader = reader
        self._guard = guard
        self._is_forced = sdk.switches.is_on(sdk.switches.PORTABLE)
        self._rings: dict[torch.device, Ring] = {}
        self._obstacles: dict[torch.device, str] = {}
        """Why a device uses array operations."""
        self._setting_up = threading.RLock()
        self._thread = _ThreadState()

    def may_serve(self, device: torch.device) -> bool:
        return device.type == "cuda" or (self._is_forced and device.type == "cpu")

    def of(self, device: torch.device) -> "Ring | None":
        """The first call for a device compiles and checks the kernel. Never during a capture."""
        if device not in self._rings and device not in self._obstacles and self.may_serve(device):
            with self._setting_up, self.falling_back(device):
                if device not in self._rings and device not in self._obstacles:
                    self._set_up(device)
        return None if device in self._obstacles else self._rings.get(device)

    def for_tensor(self, tensor: Tensor) -> "Ring | None":
        if self.may_serve(tensor.device) and sources.is_readable(tensor):
            return self.of(tensor.device)
        return None

    def measure(
        self,
        ring: "Ring",
        tensor: Tensor,
        checksum: bool,
        keep: Keep | None,
        needs_alarm: bool,
        histogram: bool = False,
    ) -> Promise | None:
        """None if the kernel could not be launched."""
        request = Request(sources.Source.of(tensor, checksum), checksum, keep, Promise(), histogram)
        if (batch := self._thread.batch) is not None and self.may_allocate:
            batch.setdefault(ring, []).append((request, tensor))
            return request.promise
        with self.falling_back(tensor.device):
            ring.measure(request, needs_alarm)
            return request.promise
        return None

    @sdk.contextmanager
    def together(self) -> Iterator[None]:
        """Tensors that are measured inside share launches. Nothing may write to them meanwhile."""
        outer, self._thread.batch = self._thread.batch, {}
        try:
            yield
        finally:
            batch, self._thread.batch = self._thread.batch, outer
            for ring, waiting in batch.items():
                self._measure_many(ring, [request for request, _ in waiting])

    @property
    def may_allocate(self) -> bool:
        return self._thread.may_allocate

    @sdk.contextmanager
    def in_graph_pool(self, maybe: bool) -> Iterator[None]:
        """Inductor warms a CUDA graph up in its pool, and raises if our tensors stay there."""
        outer, self._thread.may_allocate = self._thread.may_allocate, not maybe
        try:
            yield
        finally:
            self._thread.may_allocate = outer

    @sdk.contextmanager
    def falling_back(self, device: torch.device) -> Iterator[None]:
        """A failure inside makes the device use array operations from then on."""
        try:
            yield
        except Exception as error:
            if sdk.is_from_signal_handler(error):
                raise
            is_missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
            failure = f"the Triton kernel failed with {error!r:.300}"
            self._obstacles[device] = "Triton is not installed" if is_missing else failure
            if not is_missing:
                self._guard.report(f"{failure}; array operations are used on {device} instead")

    def send(self) -> None:
        for ring in list(self._rings.values()):
            with self._guard:
                ring.send()

    def remarks(self) -> list[str]:
        slow = dict(self._obstacles)
        return [
            *(f"{d} is measured by the Triton kernel" for d in list(self._rings) if d not in slow),
            *(f"{d} is measured by array operations: {why}" for d, why in slow.items()),
        ]

    def _measure_many(self, ring: "Ring", requests: list[Request]) -> None:
        launched = False
        try:
            with self.falling_back(ring.streams.device):
                ring.measure_many(requests)
                launched = True
        finally:
            for request in () if launched else requests:
                request.promise.settle("the Triton kernel could not be launched")

    def _set_up(self, device: torch.device) -> None:
        if (device.type == "cpu") != (os.environ.get("TRITON_INTERPRET") == "1"):
            self._obstacles[device] = "TRITON_INTERPRET=1 is for CPU tensors, and only for those"
            return
        from debug_agent.adapters.torch.cuda import ring, trial

        streams = self._streams[device]
        made = streams.set_up(lambda: ring.Ring(streams, self._reader, self._guard))
        if difference := trial.disagreement(made, self._arrays):
            raise ArithmeticError(difference)
        self._rings[device] = made

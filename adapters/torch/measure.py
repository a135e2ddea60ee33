"""Carries out an order on one tensor, wherever it lives."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from debug_agent.adapters.core import portable, switches
from debug_agent.adapters.core.probes import Order
from debug_agent.adapters.core.recorder import Shot, Stamp
from debug_agent.adapters.core.rows import Shard, subject_of
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.core.trees import leaves
from debug_agent.adapters.torch import compat, tensors
from debug_agent.adapters.torch.device import DeviceQueue, Transfer
from debug_agent.adapters.torch.shards import local_part
from debug_agent.adapters.torch.suspects import Suspects
from debug_agent.protos.summary import HAS_CHECKSUM, MEASURED, Summary, unmeasured

_PLAIN = (Tensor, nn.Parameter)


class Measurer:
    def __init__(self, runtime: Runtime) -> None:
        self.queues: dict[str, DeviceQueue] = {"": DeviceQueue(runtime.reader)}
        """By device type, for those that need a queue of their own kind."""
        self.suspects = Suspects(runtime, self._queue)
        self._recorder = runtime.recorder
        self._judge = runtime.judge
        self._last_gradient: tuple[Callable[[], object], int, bool, bytes] | None = None
        self._portable = switches.is_on(switches.PORTABLE)

    def nested(
        self, order: Order, site: Site, kind: str, phase: str, call: int, value: object
    ) -> None:
        for path, tensor in leaves(value, Tensor):
            self.tensor(order, site, kind, path, phase, call, tensor)

    def tensor(
        self,
        order: Order,
        site: Site,
        kind: str,
        path: str,
        phase: str,
        call: int,
        tensor: Tensor,
        extras: tuple[Any, ...] = (),
        seen: Stamp | None = None,
    ) -> None:
        """`seen` is for a tensor that is measured later than it was seen."""
        if order.only_stats and not self._portable and tensors.is_ordinary(tensor):
            dtype = tensors.DTYPE_NAMES[tensor.dtype]
            subject = subject_of(site.name, kind, path, phase, dtype, tensor.shape, None)
            packed = self._summarize_on_host(tensor, kind, order.checksum)
            self._recorder.stats(order, subject, call, packed)
            return
        if compat.is_transformed(tensor):
            tensor = compat.untransformed(tensor)
        plain = type(tensor) in _PLAIN
        if not plain and (isinstance(tensor, compat.FakeTensor) or nn.parameter.is_lazy(tensor)):
            return
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            order.explain("it cannot measure inside a CUDA graph")
            return
        pieces = [(tensor, None)] if plain and tensor.is_cpu else self._pieces(tensor)
        for piece, shard in pieces:
            dtype, shape = tensors.DTYPE_NAMES[piece.dtype], tensors.shape_of(piece)
            subject = subject_of(site.name, kind, path, phase, dtype, shape, shard)
            shot = self._recorder.shot(order, site, subject, call)
            self._measure(shot if seen is None else shot._replace(stamp=seen), piece, extras)

    def is_on_host(self, tensor: Tensor) -> bool:
        """Whether its statistics are known at once."""
        return tensor.is_cpu and not self._portable

    def _pieces(self, tensor: Tensor) -> Sequence[tuple[Tensor, Shard | None]]:
        if (part := local_part(tensor)) is not None:
            return [part]
        return self._queue(tensor.device).pieces(tensor)

    def _measure(self, shot: Shot, tensor: Tensor, extras: tuple[Any, ...]) -> None:
        order, site, dtype = shot.order, shot.site, tensor.dtype
        opaque = type(tensor) not in _PLAIN and compat.is_wrapper_subclass(tensor)
        readable = not opaque and tensors.has_values(tensor)
        if order.needs_summary:
            if not readable or dtype not in tensors.KERNEL_CODES:
                self._recorder.summary(shot, unmeasured(tensor.numel()))
            elif tensor.is_cpu and not self._portable:
                packed = self._summarize_on_host(tensor, shot.subject.tensor, order.checksum)
                if order.hold_bytes and self._judge.suspects(shot, packed):
                    self.suspects.hold(shot, tensor)
                self._recorder.summary(shot, packed)
            else:
                if order.hold_bytes and not order.only_context:
                    self.suspects.hold(shot, tensor)  # we cannot know yet, so all are suspects
                self._summarize_on_device(shot, tensor)
        if order.needs_value:
            if readable and dtype in tensors.COPYABLE:
                self._copy(shot, tensor, extras)
            else:
                self._recorder.lose_value(shot, f"{site.name} is not a dense array of numbers")

    def fetch(
        self,
        values: list[Tensor],
        arrived: Callable[[list[NDArray[Any]]], None],
        lost: Callable[[str], None],
    ) -> None:
        """Copies tensors to the host: at once if they are there, else with the step's results."""
        with compat.unobserved():
            device = next((v.device for v in values if not v.is_cpu), values[0].device)
            if device.type == "cpu" and not self._portable:
                arrived([tensors.as_array(tensors.dense_copy(v, "cpu")) for v in values])
                return
            queue = self._queue(device)
            queue.add(device, Transfer([queue.snapshot(v) for v in values], arrived, lost))

    def send(self) -> None:
        for queue in self.queues.values():
            queue.send()

    def _queue(self, device: torch.device) -> DeviceQueue:
        return self.queues.get(device.type) or self.queues[""]

    def _summarize_on_host(self, tensor: Tensor, kind: str, checksum: bool) -> bytes:
        """One gradient is often that of several nested sites, whose hooks run in a row."""
        if kind not in ("grad", "input_grad"):
            return tensors.summarize_host(tensor, checksum)
        last, state = self._last_gradient, (compat.version_of(tensor), checksum)
        if last is not None and last[0]() is tensor and last[1:3] == state:
            return last[3]
        packed = tensors.summarize_host(tensor, checksum)
        self._last_gradient = (weakref.ref(tensor), *state, packed)
        return packed

    def _summarize_on_device(self, shot: Shot, tensor: Tensor) -> None:
        recorder, numel, checksum = self._recorder, tensor.numel(), shot.order.checksum
        if not numel:
            recorder.summary(shot, Summary(0, flags=MEASURED | HAS_CHECKSUM * checksum).pack())
            return

        def arrived(results: list[NDArray[Any]]) -> None:
            numbers = [result.tolist() for result in results]
            parts = list(zip(numbers[::2], numbers[1::2], strict=True))
            recorder.summary(shot, portable.finish(numel, parts).pack())

        queue = self._queue(tensor.device)
        with compat.unobserved():
            results = queue.reduce(tensor, checksum)
            queue.add(
                tensor.device,
                Transfer(results, arrived, lambda why: recorder.lose_summary(shot, why)),
            )

    def _copy(self, shot: Shot, tensor: Tensor, extras: tuple[Any, ...]) -> None:
        recorder = self._recorder
        extras = extras if shot.order.call else ()
        places = [i for i, extra in enumerate(extras) if tensors.can_copy(extra)]
        values = [tensor, *(extras[i] for i in places)]
        lease = recorder.lease(shot, sum(value.nbytes for value in values))
        if lease is None:
            return
        # The originals must not be held: they would keep their autograd graph alive.
        kept = [None if isinstance(extra, Tensor) else extra for extra in extras]

        def arrived(arrays: list[NDArray[Any]]) -> None:
            for place, array in zip(places, arrays[1:], strict=True):
                kept[place] = array
            recorder.value(shot, arrays[0], lease, tuple(kept))

        self.fetch(values, arrived, lambda why: recorder.lose_value(shot, why))

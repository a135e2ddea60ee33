"""How the core gets at a PyTorch tensor, wherever it lives."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.cuda.keeping import MAX_CAUSES, Keep
from debug_agent.adapters.torch.cuda.promise import Promise
from debug_agent.adapters.torch.cuda.rings import Rings
from debug_agent.adapters.torch.cuda.script import Script
from debug_agent.adapters.torch.cuda.taps import NO_ORDER, Tap, TapAccess, TapTensor
from debug_agent.adapters.torch.cuda.timers import Timers
from debug_agent.adapters.torch.measure import tensors
from debug_agent.adapters.torch.measure.device import DeviceQueue, Transfer, finish
from debug_agent.adapters.torch.measure.in_flight import InFlight
from debug_agent.adapters.torch.measure.shards import Parts, local_part
from debug_agent.adapters.torch.measure.streams import AllStreams
from debug_agent.protos.summary import HAS_CHECKSUM, MEASURED, HealthyRange, Summary, unmeasured

if TYPE_CHECKING:
    from debug_agent.adapters.torch.cuda.ring import Ring

CAPTURING = "a CUDA graph was being captured"
NEEDS_KERNEL = "a graph that was compiled for the Triton kernel cannot use array operations"


class Piece(NamedTuple):
    """The part of a tensor that gets one row."""

    tensor: Tensor
    shard: sdk.Shard | None = None
    unchanged: bool = False
    """Whether nothing can have written to any tensor since this thread's previous reading."""
    needs_alarm: bool = False
    """Whether it is only worth reading if the device has found a bad tensor in this step."""
    histogram: bool = False


class _LastReading(threading.local):
    tensor: Callable[[], Tensor | None] | None = None
    checksum = histogram = False
    promise = Promise()


class Measurer(sdk.TensorAccess):
    def __init__(
        self, runtime: sdk.Runtime, causes_of: Callable[[sdk.Observation], Iterable[sdk.Cause]]
    ) -> None:
        reader, guard = runtime.reader, runtime.guard
        self.in_flight = InFlight()
        self.streams = AllStreams()
        self.queues: dict[str, DeviceQueue] = {"": DeviceQueue(reader, self.streams)}
        """Array operations and copies. By device type, for those that need their own kind."""
        self.rings = Rings(self.streams, self.queues[""], reader, guard)
        self.timers = Timers(self.streams, reader)
        self.script: Script | None = None
        """The script of the CUDA graph that is being captured."""
        self._causes_of = causes_of
        self.native = sdk.HostReader(Tensor, tensors.locate, torch.get_num_threads)
        self.reads_host = not sdk.switches.is_on(sdk.switches.PORTABLE)
        """Whether the statistics of a CPU tensor are known at once."""
        self._requests, self._stamp = runtime.tensors, runtime.recorder.stamp
        self._guard, self._sites = guard, runtime.sites
        self._taps = TapAccess()
        self._last = _LastReading()

    def record(
        self,
        request: sdk.TensorRequest,
        site: sdk.Site,
        slot: int,
        call: int,
        tensor: Tensor | Parts,
        readings: sdk.StepReadings,
        extras: tuple[Any, ...],
        summary: bytes | None,
        unchanged: bool = False,
        stamp: sdk.Stamp | None = None,
    ) -> bool:
        """Records a tensor that native code could not finish, with its `summary` if one was made.

        Returns whether a device has a reading that the next site may reuse.
        """
        if isinstance(tensor, TapTensor):
            self.record_tap(request, site, slot, call, tensor.tap)
            return False
        if isinstance(tensor, Parts):
            self._record_parts(request, site, slot, call, tensor, readings)
            return False
        tensor = compat.untransformed(tensor)
        if isinstance(tensor, compat.FakeTensor) or torch.nn.parameter.is_lazy(tensor):
            return False
        if self.is_captured(tensor):
            self._add_tap(request, site, slot, call, tensor)
            return False
        is_late = stamp is not None
        needs_alarm = is_late and not self._requests.measure_inputs
        if not (unchanged or is_late):
            self._last.tensor = None
        for part, shard in self._pieces(tensor):
            if type(part) in self.in_flight.unwrap:
                when = stamp or self._stamp(readings)
                read = partial(self._record_arrived, request, site, slot, call, shard, when)
                self.in_flight.read(part, read, request.probes)
                continue
            place = request, site, slot, call, Piece(part, shard, unchanged, needs_alarm), extras
            self._requests.record(self, *place, readings=readings, stamp=stamp, summary=summary)
        return self._last.tensor is not None

    def record_tap(
        self, request: sdk.TensorRequest, site: sdk.Site, slot: int, call: int, tap: Tap
    ) -> None:
        if request.checksum and not tap.in_order:
            sdk.explain_skip(request.probes, NO_ORDER)
        self._requests.record(self._taps, request, site, slot, call, tap)

    def is_captured(self, tensor: Tensor) -> bool:
        """Whether our own work on the tensor would end up in a CUDA graph, or break its capture."""
        return self.script is not None or (
            tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        )

    def has_kernel(self, tensor: Tensor) -> bool:
        return (
            not self.is_captured(tensor)
            and tensors.can_copy(tensor)
            and self._ring(tensor) is not None
        )

    def describe(self, piece: Piece) -> sdk.Layout:
        return tensors.DTYPE_NAMES[piece.tensor.dtype], tensors.shape_of(piece.tensor), piece.shard

    def summarize(self, piece: Piece, checksum: bool) -> bytes | sdk.Later[bytes]:
        tensor, numel = piece.tensor, piece.tensor.numel()
        if tensor.dtype not in tensors.KERNEL_CODES or not tensors.can_copy(tensor):
            return unmeasured(numel)
        if tensor.is_cpu and self.reads_host:
            return tensors.summarize_host(tensor, checksum, piece.histogram)
        if not numel:
            return Summary(0, flags=MEASURED | HAS_CHECKSUM * checksum).pack()
        return self._earlier(piece, checksum) or self._read(piece, checksum, None)

    def summarize_with_histogram(self, piece: Piece, checksum: bool) -> bytes | sdk.Later[bytes]:
        return self.summarize(piece._replace(histogram=True), checksum)

    def summarize_and_keep(
        self, seen: sdk.Observation, piece: Piece, healthy: Sequence[HealthyRange]
    ) -> sdk.Later[bytes] | None:
        tensor, request = piece.tensor, seen.request
        piece = piece._replace(histogram=request.histogram)
        if not tensors.can_copy(tensor):
            return None
        if (ring := self._ring(tensor)) is None:
            if self.rings.may_allocate:
                return None
            summary = self.summarize(piece, request.checksum)  # and hold no copy
            return summary if callable(summary) else lambda deliver, _lost: deliver(summary)
        earlier = self._earlier(piece, request.checksum)
        if seen.key.tensor == "input" and request.only_context:  # kept as its site's cause
            return earlier or self._read(piece, request.checksum, None)
        if earlier and not request.only_context:  # kept for the site that it came from
            return earlier
        if (arena := ring.make_arena(request.hold_bytes)) is None:
            sdk.explain_skip(request.probes, "the device has no room for hold_bytes; lower it")
            return earlier or self._read(piece, request.checksum, None)
        causes = ((cause, cause.tensor.tensor) for cause in self.causes(seen))
        near = (
            (c, t) for c, t in causes if tensors.can_copy(t) and self.rings.for_tensor(t) is ring
        )
        own = sdk.Cause(seen.stamp, seen.key, seen.call, None), tensor
        keep = Keep(arena, healthy, [own, *itertools.islice(near, MAX_CAUSES)])
        # The gradient of an input has just been read as that of an output, and was kept if bad.
        # Only then is it read again, to keep this site's inputs and weights too.
        piece = piece._replace(needs_alarm=earlier is not None)
        promise = self._read(piece, request.checksum, keep)
        return earlier or promise

    def why_no_copy(self, piece: Piece) -> str:
        return "" if tensors.can_copy(piece.tensor) else "it is not a dense array of numbers"

    def size(self, piece: Piece, extras: tuple[Any, ...] = ()) -> int:
        values = piece.tensor, *filter(tensors.can_copy, extras)
        return sum(self.streams[v.device].pinned_bytes(v.nbytes) for v in values)

    def copy_with(self, piece: Piece, extras: tuple[Any, ...]) -> sdk.Later[sdk.Copied]:
        places = [place for place, extra in enumerate(extras) if tensors.can_copy(extra)]
        values = [piece.tensor, *(extras[place] for place in places)]
        # The originals must not be held: they would keep their autograd graph alive.
        kept = [None if isinstance(extra, Tensor) else extra for extra in extras]

        def with_extras(arrays: list[NDArray[Any]]) -> sdk.Copied:
            for place, array in zip(places, arrays[1:], strict=True):
                kept[place] = array
            return arrays[0], tuple(kept)

        return lambda deliver, lost: self.fetch(values, lambda a: deliver(with_extras(a)), lost)

    def hold(self, piece: Piece) -> Callable[[], NDArray[Any]]:
        with compat.unobserved():
            return self._queue(piece.tensor.device).hold(piece.tensor)

    def causes(self, seen: sdk.Observation) -> Iterable[sdk.Cause]:
        return self._causes_of(seen)

    def fetch(
        self,
        values: list[Tensor],
        arrived: Callable[[list[NDArray[Any]]], None],
        lost: Callable[[str], None],
    ) -> None:
        """Copies tensors to the host: at once if they are there, else with the step's results."""
        with compat.unobserved():
            first = next((v for v in values if not v.is_cpu), values[0])
            if first.is_cpu and self.reads_host:
                arrived([tensors.as_array(tensors.dense_copy(v, "cpu")) for v in values])
            elif self.is_captured(first):
                lost(CAPTURING)
            else:
                queue = self._queue(first.device)
                queue.add(
                    first.device, Transfer([queue.snapshot(v) for v in values], arrived, lost)
                )

    def send(self) -> None:
        """Starts the results on their way to the host."""
        if self.script is not None:
            return
        self.rings.send()
        self.timers.send()
        for queue in self.queues.values():
            queue.send()

    def _record_parts(
        self,
        request: sdk.TensorRequest,
        site: sdk.Site,
        slot: int,
        call: int,
        parts: Parts,
        readings: sdk.StepReadings,
    ) -> None:
        for part, shard in parts:
            if self.is_captured(part):
                sdk.explain_skip(request.probes, CAPTURING)
            else:
                piece = Piece(part, shard)
                self._requests.record(self, request, site, slot, call, piece, readings=readings)
        self._last.tensor = None

    def _record_arrived(
        self,
        request: sdk.TensorRequest,
        site: sdk.Site,
        slot: int,
        call: int,
        shard: sdk.Shard | None,
        stamp: sdk.Stamp,
        tensor: Tensor,
    ) -> None:
        """The row keeps the place in the step at which the tensor was seen."""
        piece = Piece(tensor, shard)
        self._requests.record(self, request, site, slot, call, piece, stamp=stamp)
        self._last.tensor = None

    def _earlier(self, piece: Piece, checksum: bool) -> Promise | None:
        """This thread's previous reading, if it is of the same, unchanged tensor and suffices."""
        last = self._last
        is_same = piece.unchanged and last.tensor is not None and last.tensor() is piece.tensor
        is_enough = last.checksum == checksum and (last.histogram or not piece.histogram)
        return last.promise if is_same and is_enough else None

    def _read(self, piece: Piece, checksum: bool, keep: Keep | None) -> Promise:
        tensor, promise = piece.tensor, None
        if (ring := self._ring(tensor)) is not None:
            promise = self.rings.measure(
                ring, tensor, checksum, keep, piece.needs_alarm, piece.histogram
            )
        promise = promise or self._reduce(tensor, checksum, piece.histogram)
        if not piece.needs_alarm and self.rings.may_serve(tensor.device):
            last = self._last
            last.tensor, last.checksum, last.promise = weakref.ref(tensor), checksum, promise
            last.histogram = piece.histogram
        return promise

    def _ring(self, tensor: Tensor) -> "Ring | None":
        """The Triton kernel's ring. Sections with a budget make do with the framework's own ops."""
        uses_stock_ops = self._sites.only_budgeted_read and self.rings.may_allocate
        return None if uses_stock_ops else self.rings.for_tensor(tensor)

    def _reduce(self, tensor: Tensor, checksum: bool, histogram: bool) -> Promise:
        promise, numel, queue = Promise(), tensor.numel(), self._queue(tensor.device)
        if not self.rings.may_allocate:
            promise.settle(NEEDS_KERNEL)
            return promise
        try:
            with compat.unobserved():
                results = queue.reduce(tensor, checksum, histogram)
                by_value = not tensor.is_floating_point()
                arrived = lambda arrays: promise.settle(finish(numel, arrays, by_value))  # noqa: E731
                queue.add(tensor.device, Transfer(results, arrived, promise.settle))
        except Exception as error:
            if not self._guard.absorbs(error):
                raise
            promise.settle(f"reading a tensor failed with {type(error).__name__}")
        return promise

    def _add_tap(
        self, request: sdk.TensorRequest, site: sdk.Site, slot: int, call: int, tensor: Tensor
    ) -> None:
        if self.script is None or self.script.taps is None:
            sdk.explain_skip(request.probes, CAPTURING)
            return
        part, shard = local_part(tensor) or (tensor, None)
        tap = self.script.taps.add(part, shard, request.checksum)
        self.script.add_tensor(site, slot, call, tap)

    def _pieces(self, tensor: Tensor) -> Sequence[tuple[Tensor, sdk.Shard | None]]:
        if (part := local_part(tensor)) is not None:
            return [part]
        return self._queue(tensor.device).pieces(tensor)

    def _queue(self, device: torch.device) -> DeviceQueue:
        return self.queues.get(device.type) or self.queues[""]

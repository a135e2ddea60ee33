"""Turns the readings of a finished launch into records, on the reader thread."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from debug_agent.adapters.core.clock import Moment
from debug_agent.adapters.core.probes import Order, Watch
from debug_agent.adapters.core.recorder import QUEUE_FULL, Shot
from debug_agent.adapters.core.rows import Shard, Subject, subject_of
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.jax.arming import WHILE_TRIPS
from debug_agent.adapters.jax.calls import Calls
from debug_agent.adapters.jax.emit import read_as, stored_as
from debug_agent.adapters.jax.mailbox import UNKNOWN_TAP, Reading
from debug_agent.adapters.jax.program import Point, Program, wanting
from debug_agent.adapters.jax.taps import FROM_DEVICE, Visit, reordered
from debug_agent.protos.summary import unmeasured


@dataclass(frozen=True)
class Launch:
    program: Program
    points: list[Point]
    watches: list[Watch | None]
    """What was asked of each point when the launch was dispatched."""
    moment: Moment
    devices: Sequence[Any]
    wait: Callable[[float], bool]
    take: Callable[[], tuple[Sequence[tuple[Any, ...]], dict[int, int]]]


class Delivery:
    def __init__(self, runtime: Runtime) -> None:
        self._recorder = runtime.recorder
        self._guard = runtime.guard
        self._calls = Calls()
        self._open: weakref.WeakKeyDictionary[Visit, dict[object, Any]] = (
            weakref.WeakKeyDictionary()
        )
        """Extras, and the starts of spans, until the output that they belong to."""

    def deliver(self, launch: Launch, finished: bool) -> None:
        readings, dropped = launch.take()
        # Each device's readings are in program order; taking them in turn keeps it overall.
        made: Counter[int] = Counter()
        turns = []
        for reading in readings:
            made[reading[0]] += 1
            turns.append((made[reading[0]], reading[0], reading))
        subjects: dict[tuple[int, int], Subject] = {}  # a loop gives many readings of each
        for _, _, fields in sorted(turns):
            reading = Reading._make(fields)
            point, key = launch.points[reading.tap], (reading.tap, reading.device)
            if key not in subjects:
                subjects[key] = _subject(point, reading, launch.devices)
            self._record(launch, reading, subjects[key])
        for tap, count in dropped.items():
            full = QUEUE_FULL.format("rows")
            long = f"a loop passed the {WHILE_TRIPS} trips that the portable path has room for"
            self._lose(launch, tap, count, long if tap == UNKNOWN_TAP else full)
        if not finished:
            self._lose(launch, UNKNOWN_TAP, 1, f"a launch of {launch.program.name} did not finish")

    def _record(self, launch: Launch, reading: Reading, subject: Subject) -> None:
        point, watch = launch.points[reading.tap], launch.watches[reading.tap]
        assert watch is not None
        tap, recorder = point.tap, self._recorder
        if tap.tensor == "extra":
            held = self._open.setdefault(tap.visit, {})
            held[reading.device, tap.path] = _array(point, reading, subject)
            return
        call = self._calls.number(launch.moment, point, reading.device)
        stamp = (launch.moment, recorder.stamp()[1], reading.time_ns)
        if watch.trace and tap.edge == "start":
            self._open.setdefault(tap.visit, {})[reading.device, point.site] = stamp
        elif watch.trace and tap.edge == "end":
            start = self._open.get(tap.visit, {}).pop((reading.device, point.site), stamp)
            recorder.span(watch.trace, point.site, tap.phase, start, stamp[2] - start[2])
        order = watch.orders.get(tap.tensor)
        if order is not None and order.only_stats and reading.summary:
            recorder.stats(order, subject, call, reading.summary, stamp)
        elif order is not None:
            shot = recorder.shot(order, point.site, subject, call, stamp)
            if order.needs_summary:
                recorder.summary(shot, reading.summary or unmeasured(math.prod(subject.shape)))
            self._value(launch, order, shot, point, reading)

    def _value(
        self, launch: Launch, order: Order, shot: Shot, point: Point, reading: Reading
    ) -> None:
        recorder, array = self._recorder, _array(point, reading, shot.subject)
        if array is None:
            if (
                order.needs_value
                and len(launch.devices) > 1
                and launch.devices[0].platform == "tpu"
            ):
                recorder.lose_value(shot, "on TPU, a sharded tensor is only copied in shard_map")
            elif order.needs_value:
                recorder.lose_value(shot, QUEUE_FULL.format("tensors"))
        elif (lease := recorder.lease(shot, array.nbytes)) is not None:
            held = self._open.get(point.tap.visit, {})
            extras = tuple(
                held.get((reading.device, str(number))) if extra is FROM_DEVICE else extra
                for number, extra in enumerate(point.tap.visit.extras)
            )
            recorder.value(shot, array, lease, extras)

    def _lose(self, launch: Launch, tap: int, count: int, reason: str) -> None:
        pairs = list(zip(launch.points, launch.watches, strict=True))
        chosen = pairs if tap == UNKNOWN_TAP else [pairs[tap]]
        for state in {s for point, watch in chosen if watch for s in wanting(watch, point.tap)}:
            state.dropped += count
            state.trouble = reason
        for _ in range(count):
            self._recorder.outbox.lose("stats")


def _subject(point: Point, reading: Reading, devices: Sequence[Any]) -> Subject:
    (whole, dtype), tap, shard = stored_as(point.aval), point.tap, None
    replica, offset = reading.place[0], reading.place[1 : 1 + len(whole)]
    shape = reading.place[1 + len(whole) :]
    if len(devices) > 1:
        whole = tuple(reordered(whole, tap.order))
        if (manual := point.manual) is not None:
            if len(manual.split) > len(whole):
                whole, offset, shape = (1,), [0], [1]
            sizes = list(whole)
            for dimension, axes in enumerate(reordered(manual.split, tap.order)):
                offset[dimension] += manual.index(axes, reading.device) * whole[dimension]
                sizes[dimension] *= manual.count(axes)
            copies = manual.replicated
            replica = replica * manual.count(copies) + manual.index(copies, reading.device)
            whole = tuple(sizes)
        device = devices[reading.device]
        shard = Shard(f"{device.platform}:{device.id}", tuple(offset), whole, replica)
    name = point.site.name
    return subject_of(name, tap.tensor, tap.path, tap.phase, dtype.name, tuple(shape), shard)


def _array(point: Point, reading: Reading, subject: Subject) -> NDArray[Any] | None:
    if reading.value is None:
        return None
    dtype = stored_as(point.aval)[1]
    flat = reading.value.reshape(-1).view(read_as(dtype))
    return flat.astype(dtype, copy=False).reshape(subject.shape)

"""Carries out actions: what an adapter has measured becomes rows, dumps, prints and callbacks."""

import itertools
import json
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import time_ns
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from debug_agent.adapters.core.budget import Budget, Lease
from debug_agent.adapters.core.clock import Clock, Moment
from debug_agent.adapters.core.guard import Guard
from debug_agent.adapters.core.identity import Launch
from debug_agent.adapters.core.outbox import Outbox
from debug_agent.adapters.core.probes import Order, Probes
from debug_agent.adapters.core.rows import Row, Subject
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.core.worker import Worker
from debug_agent.protos.summary import LAYOUT, MEASURED, Summary
from debug_agent.protos.tables import ROW_BYTES

if TYPE_CHECKING:
    from debug_agent.adapters.core.rules.judge import Judge

Stamp = tuple[Moment, int, int]
"""Where a record stands in the run: its step, `seq` and time."""

MAX_LISTING_CHARS = 1 << 20
QUEUE_FULL = "the queue was full; if the agent is up, probe less or raise [queue] {}"


@dataclass(frozen=True)
class Record:
    """What a callback receives. `value` is a read-only copy."""

    site: str
    source: str
    step: int
    rank: int
    phase: str
    value: NDArray[Any]
    extras: tuple[Any, ...]
    tensor: str
    path: str
    call: int


Callback = Callable[[Record], object]


class Shot(NamedTuple):
    """One tensor at one site. It is stamped when it is seen; its results may come much later."""

    stamp: Stamp
    order: Order
    site: Site
    subject: Subject
    call: int


class Recorder:
    """Safe to call from any thread."""

    def __init__(
        self,
        clock: Clock,
        launch: Launch,
        guard: Guard,
        callbacks: Mapping[str, Callback],
        judge: "Judge",
    ) -> None:
        self._judge = judge
        self.outbox = Outbox(lambda: launch.identity, self._loss_row)
        self.budget = Budget()
        self.caller = Worker("debug-agent callbacks", guard)
        self._clock = clock
        self._launch = launch
        self._guard = guard
        self._callbacks = callbacks
        self._seq = itertools.count()

    def stamp(self) -> Stamp:
        return self._clock.moment, next(self._seq), time_ns()

    def shot(
        self, order: Order, site: Site, subject: Subject, call: int, stamp: Stamp | None = None
    ) -> Shot:
        """Counts a firing. Follow with `summary` and `value`, as far as the order needs them."""
        self._fire(order, subject, stamp)
        shot = Shot(stamp or self.stamp(), order, site, subject, call)
        if order.judged:
            self._judge.expect(shot.stamp, unannounced=stamp is not None)
        return shot

    def summary(self, shot: Shot, packed: bytes) -> None:
        order = shot.order
        if order.stats:
            self._store_stats(order, ("stats", *shot.stamp, shot.subject, shot.call, packed))
        if order.judged:
            self._judge.observe(shot, packed)
        for rule in order.compared_for:
            self.outbox.put(("fingerprints", *shot.stamp, shot.subject, rule, packed), record=False)
        if order.print:
            sys.stdout.write(_describe(shot, Summary.unpack(packed), self._launch.identity.rank))
            sys.stdout.flush()

    def stats(
        self, order: Order, subject: Subject, call: int, packed: bytes, stamp: Stamp | None = None
    ) -> None:
        """The short way through `shot` and `summary`, for an order that is `only_stats`."""
        self._fire(order, subject, stamp)
        self._store_stats(order, ("stats", *(stamp or self.stamp()), subject, call, packed))

    def lease(self, shot: Shot, size: int) -> Lease | None:
        """Room for a copy of `size` bytes. Ask first; a refusal is counted and explained."""
        wanting = shot.order.dump + shot.order.call
        if not wanting:  # for `keeps_nonfinite`
            has_room = self._judge.has_room(shot.order, shot.stamp, size)
            return self.budget.lease(0) if has_room else None
        limits = [(state.probe.max_bytes, state.bytes) for state in wanting]
        if all(limit is not None and used + size > limit for limit, used in limits):
            self.lose_value(shot, f"a tensor of {size} bytes would pass its max_bytes")
            return None
        lease = self.budget.lease(size + ROW_BYTES)
        if lease is None:
            self.lose_value(shot, QUEUE_FULL.format("tensors"))
            return None
        for state in wanting:
            state.bytes += size
        return lease

    def value(
        self, shot: Shot, array: NDArray[Any], lease: Lease, extras: tuple[Any, ...] = ()
    ) -> None:
        """Takes over `array`, a C-contiguous copy that nothing else may write to."""
        array.flags.writeable = False
        order = shot.order
        rule = next((state.on_behalf_of for state in order.dump if state.on_behalf_of), None)
        row = ("dumps", *shot.stamp, shot.subject, shot.call, rule)
        if order.dump and not self.outbox.put(row, tensor=(array, lease)):
            _count_drop(order.dump, QUEUE_FULL.format("rows"))
        if order.keeps_nonfinite and (not order.needs_value or not np.isfinite(array).all()):
            place = shot.stamp, shot.subject, shot.call
            self._judge.hold(order, place, array.nbytes, lambda: lambda: array)
        if order.call:
            self.caller.submit(lambda: self._call(shot, array, extras, lease))

    def dump(self, row: Row, array: NDArray[Any]) -> bool:
        """Queues a copy that a rule has held. False if there was no room, which is counted."""
        lease = self.budget.lease(array.nbytes + ROW_BYTES)
        if lease is None:
            self.outbox.lose("dumps")
        return lease is not None and self.outbox.put(row, tensor=(array, lease))

    def lose_summary(self, shot: Shot, reason: str) -> None:
        if shot.order.judged:
            self._judge.miss(shot.stamp)
        if shot.order.stats:
            self.outbox.lose("stats")
        _count_drop(shot.order.probes, reason)

    def lose_value(self, shot: Shot, reason: str) -> None:
        if shot.order.dump:
            self.outbox.lose("dumps")
        _count_drop(tuple({*shot.order.dump, *shot.order.call}), reason)

    def span(self, probes: Probes, site: Site, phase: str, start: Stamp, duration_ns: int) -> None:
        self.count(probes, current=start[0].calls is self._clock.moment.calls)
        thread = threading.current_thread().name
        if not self.outbox.put(("spans", *start, site.name, phase, start[2], duration_ns, thread)):
            _count_drop(probes, QUEUE_FULL.format("rows"))

    @staticmethod
    def count(probes: Probes, current: bool = True) -> None:
        """Counts a firing that has no tensor."""
        for state in probes:
            state.fired += 1
            state.seen |= current

    def event(
        self,
        kind: str,
        message: str,
        *,
        cause: str | None = None,
        frames: str | None = None,
        graph: str | None = None,
        count: int = 1,
        duration_ns: int | None = None,
        site: str | None = None,
        details: Mapping[str, object] | None = None,
        stamp: Stamp | None = None,
    ) -> None:
        columns = kind, cause, message, frames, graph, count, duration_ns, site
        self.row("events", *columns, None if details is None else json.dumps(details), stamp=stamp)

    def listing(self, name: str, graph: str, framework: str, text: str) -> None:
        """A row of `graphs`."""
        if len(text) > MAX_LISTING_CHARS:
            half = MAX_LISTING_CHARS // 2
            text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
        self.row("graphs", name, graph, framework, text)

    def row(self, table: str, *columns: str | float | None, stamp: Stamp | None = None) -> None:
        """A row of any table that holds text, with its columns in the order of `TABLES`."""
        size = ROW_BYTES + sum(sys.getsizeof(c) for c in columns if isinstance(c, str))
        self.outbox.put((table, *(stamp or self.stamp()), *columns), size)

    def _fire(self, order: Order, subject: Subject, stamp: Stamp | None) -> None:
        current = stamp is None or stamp[0].calls is self._clock.moment.calls
        for state in order.probes:
            state.fired += 1
            state.seen |= current
            state.last = subject

    def _store_stats(self, order: Order, row: Row) -> None:
        if self.outbox.put(row):
            for state in order.probes:
                state.bytes += LAYOUT.size
        else:
            _count_drop(order.probes, QUEUE_FULL.format("rows"))

    def _loss_row(self, table: str, count: int) -> Row:
        message = f"{count} records for the table {table} were dropped; `status` says why"
        return ("events", *self.stamp(), "dropped", table, message, None, None, count, *[None] * 3)

    def _call(self, shot: Shot, array: NDArray[Any], extras: tuple[Any, ...], _: Lease) -> None:
        site, tensor, path, phase, *_rest = shot.subject
        step, rank = shot.stamp[0].step, self._launch.identity.rank
        record = Record(
            site, shot.site.source, step, rank, phase, array, extras, tensor, path, shot.call
        )
        for name in dict.fromkeys(state.probe.callback for state in shot.order.call):
            trouble = self._run_callback(name, record)
            if trouble:
                self._guard.report(trouble, key=f"callback {name}")
                _count_drop(tuple(s for s in shot.order.call if s.probe.callback == name), trouble)

    def _run_callback(self, name: str, record: Record) -> str:
        callback = self._callbacks.get(name)
        if callback is None:
            known = ", ".join(map(repr, sorted(self._callbacks))) or "none"
            return f"no callback is registered as {name!r} (known: {known}); see register_callback"
        try:
            callback(record)
        except BaseException as error:  # noqa: BLE001  (the user's code, on our thread)
            return f"the callback {name!r} raised {error!r}"
        return ""


def _count_drop(probes: Probes, reason: str) -> None:
    for state in probes:
        state.dropped += 1
        state.trouble = reason


def _describe(shot: Shot, summary: Summary, rank: int) -> str:
    site, tensor, path, phase, dtype, shape, _ = shot.subject
    what = f"{tensor}[{path}]" if path else tensor
    line = f"[rank {rank} step {shot.stamp[0].step}] {site} {what} {phase} {dtype}{list(shape)}"
    if summary.flags & MEASURED:
        line += "".join(f" {k}={getattr(summary, k):.6g}" for k in ("min", "max", "mean", "std"))
        line += f" nan={summary.nan} inf={summary.inf}"
    return line + "\n"

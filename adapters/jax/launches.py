"""Gives each launch of a program its ticket as JAX dispatches it, and waits for its readings."""

import threading
import time
from collections import deque
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.jax import compat, tickets
from debug_agent.adapters.jax.delivery import Delivery, Launch
from debug_agent.adapters.jax.emit import Target, read_as, stored_as
from debug_agent.adapters.jax.program import Program, wanting
from debug_agent.adapters.jax.steps import Steps
from debug_agent.adapters.jax.taps import Tap, Visit, sink_p
from debug_agent.adapters.native import DTYPES
from debug_agent.protos.tables import ROW_BYTES

MAX_PENDING = 4096
OVERTAKEN_SECONDS = 60.0
"""How long we wait for a launch that may have failed, once one of another program has finished."""

_STAND_IN = Tap(Visit(site=Site("", "jax", "", "")), "output", "")


@partial(jax.jit, static_argnums=1)
def _record_concrete(x: jax.Array, order: tuple[int, ...]) -> None:
    """Compiled once for each shape, and lent to whichever site has such an array outside `jit`."""
    sink_p.bind(x, tap=replace(_STAND_IN, order=order))


class _Thread(threading.local):
    concrete: tuple[Site, Tap] | None = None


class Launches:
    def __init__(self, runtime: Runtime, steps: Steps) -> None:
        self.runtime = runtime
        self.steps = steps
        self.thread = _Thread()
        self._delivery = Delivery(runtime)
        self._pending: deque[Launch] = deque()

    def record_concrete(self, site: Site, tap: Tap, x: Any) -> None:
        if tickets.gate_of(site.watch, tap):
            self.thread.concrete = site, tap
            try:
                with jax.disable_jit(False), jax.transfer_guard("allow"), compat.no_mesh():
                    _record_concrete(x, tap.order)
            finally:
                self.thread.concrete = None

    @property
    def is_backed_up(self) -> bool:
        return len(self._pending) >= MAX_PENDING

    def follow(self, launch: Launch) -> None:
        self._pending.append(launch)
        self.runtime.reader.submit(self._collect)

    def _collect(self) -> None:
        launch, began = self._pending[0], time.monotonic()
        try:
            while not (finished := launch.wait(1.0)) and not self.runtime.closed:
                # A launch that has failed never says so.
                done = [later.points for later in list(self._pending)[1:] if later.wait(0)]
                late = time.monotonic() > began + OVERTAKEN_SECONDS
                if any(points is launch.points for points in done) or (done and late):
                    finished = launch.wait(1.0)
                    break
            self._delivery.deliver(launch, finished)
        finally:
            self._pending.popleft()


class Dispatcher:
    """Supplies one program's tickets. It runs at every launch, so the idle path is kept short."""

    def __init__(self, launches: Launches, program: Program, target: Target, journal: Any) -> None:
        self._launches = launches
        self._program = program
        self._target = target
        self._journal = journal
        self._aval = compat.plain_aval([target.ticket_words], np.int32)
        self._is_lent = any(point.site is _STAND_IN.visit.site for point in program.points)
        self._idle: tuple[object, Any] = (None, None)

    def __call__(self, sharding: Any) -> Any:
        runtime, program = self._launches.runtime, self._program
        if not runtime.closed:
            with runtime.guard:
                if program.counts_steps:
                    self._launches.steps.called(
                        program.function, program.name, program.differentiates
                    )
                elif not runtime.in_step:
                    runtime.begin_step()
                if self._is_lent or any(site.watch for site in program.sites):
                    ticket = self._open(sharding)
                    if ticket is not None:
                        return ticket
        if self._idle[0] is not sharding:
            self._idle = sharding, self._put(sharding, np.zeros(self._aval.shape, np.int32))
        return self._idle[1]

    def _open(self, sharding: Any) -> Any:
        runtime, points = self._launches.runtime, self._program.points
        if self._is_lent and (concrete := self._launches.thread.concrete):
            points = [replace(points[0], site=concrete[0], tap=concrete[1])]
        for site in self._program.sites:
            if site.watch is not None and site.watch.name:
                runtime.recorder.count(site.watch.name)
        watches = [point.site.watch for point in points]
        gates = [tickets.gate_of(w, point.tap) for w, point in zip(watches, points, strict=True)]
        if not any(gates):
            return None
        asking = {s for w, p in zip(watches, points, strict=True) if w for s in wanting(w, p.tap)}
        for state in asking:
            state.seen = True
        if self._launches.is_backed_up:
            runtime.recorder.outbox.lose("stats")
            for state in asking:
                state.dropped += 1
                state.trouble = "launches came faster than their records could be read; use `every`"
            return None
        local, room = len(sharding.addressable_devices), runtime.plan.queue_tensor_bytes
        if self._target.rows is None:
            number = self._journal.open(local, runtime.plan.queue_row_bytes // ROW_BYTES, room)
        else:
            number = self._journal.open(local, room, self._target.rows, self._tensors)
        ticket = self._put(sharding, np.array([number, 0, 0, *gates], np.int32))
        devices, moment = compat.devices_of(sharding), runtime.clock.moment
        wait, take = partial(self._journal.wait, number), partial(self._journal.take, number)
        self._launches.follow(Launch(self._program, points, watches, moment, devices, wait, take))
        return ticket

    @cached_property
    def _tensors(self) -> list[tuple[int, bool]]:
        stored = (stored_as(point.aval) for point in self._program.points)
        return [(len(shape), read_as(dtype).name in DTYPES) for shape, dtype in stored]

    def _put(self, sharding: Any, words: Any) -> Any:
        rows, devices = [], []
        for partition, device in enumerate(compat.devices_of(sharding)):
            if device in sharding.addressable_devices:
                rows.append(words.copy())
                rows[-1][tickets.DEVICE] = partition
                devices.append(device)
        return compat.put_each(self._aval, sharding, rows, devices)

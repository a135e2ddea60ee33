"""Gives each launch its gate vector as JAX dispatches it, and waits for its readings."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from debug_agent.adapters.jax import compat, sources
from debug_agent.adapters.jax.lower import gate_vectors
from debug_agent.adapters.jax.lower.abilities import Abilities, concerns, needs_loss, wanting
from debug_agent.adapters.jax.lower.backend import Backend
from debug_agent.adapters.jax.lower.emit import Target, read_as, stored_as
from debug_agent.adapters.jax.lower.program import Point, Program
from debug_agent.adapters.jax.run.delivery import Delivery, PendingLaunch
from debug_agent.adapters.jax.run.history import Launch, Suspected
from debug_agent.adapters.jax.trace.modules import Modules
from debug_agent.adapters.jax.trace.steps import StepCounter
from debug_agent.adapters.jax.trace.taps import NOTE, Tap, Visit, sink_p
from debug_agent.adapters.sdk import (
    Guard,
    Probes,
    ProbeState,
    Recorder,
    Site,
    SiteRequest,
    Sites,
    Steps,
    Worker,
)
from debug_agent.protos.tables import ROW_BYTES

MAX_PENDING = 4096
BACKED_UP = "launches came faster than their records could be read; use `every`"
UNABLE = "it missed launches of {}, which was compiled before this probe asked for more than stats"
OVERTAKEN_SECONDS = 60.0
"""How long to wait for a launch once a later launch, of another program, has finished."""

_SHARED_TAP = Tap(Visit(site=Site("", "jax", "", "")), "output", "")
_FOR_LOSS = SiteRequest.of(())
"""The request for the tap on a loss, whose reading is stored as a note and not as statistics."""


@partial(jax.jit, static_argnums=(1, 2))
def _record_concrete(x: jax.Array, order: tuple[int, ...], gate: int) -> None:
    """Records an array outside `jit`. All sites share it, and it compiles once per shape."""
    sink_p.bind(x, tap=replace(_SHARED_TAP, order=order, shared_gate=gate))


class _Thread(threading.local):
    concrete: tuple[Site, Tap] | None = None
    suspected: Suspected | None = None
    """The launch that is being dispatched with open gates, until its call has returned."""
    launch = 0
    """The number of the launch that is being dispatched, until its hidden output is here."""


class _Gating(NamedTuple):
    """The gates of a program's taps for one set of requests."""

    asked: list[SiteRequest | None]
    served: list[SiteRequest | None]
    """The same, without the probes in `unable`."""
    gates: list[int]
    probes: set[ProbeState]
    unable: set[ProbeState]
    """The probes that ask more of a tap than it was compiled for."""

    @classmethod
    def of(cls, points: list[Point], asked: list[SiteRequest | None]) -> "_Gating":
        gating, request_of = cls(asked, [], [], set(), set()), cache(SiteRequest.of)
        for point, request in zip(points, asked, strict=True):
            tap, lacks = point.tap, ~point.abilities
            if request and not all(concerns(state, tap) for state in wanting(request, tap)):
                request = request_of(tuple(s for s in _probes_of(request) if concerns(s, tap)))
            if request and gate_vectors.gate_of(request, tap) & lacks:
                probes = set(wanting(request, tap))
                alone = {s: gate_vectors.gate_of(SiteRequest.of((s,)), tap) for s in probes}
                # A rule still judges the statistics, though it can hold nothing for its dump.
                unable = {s for s in probes if s.rule is None and alone[s] & lacks}
                gating.unable.update(s for s in unable if not s.probe.budget)
                request = SiteRequest.of(tuple(probes - unable)) if unable else request
            gating.served.append(request)
            gating.gates.append(gate_vectors.gate_of(request, tap) & point.abilities)
            gating.probes.update(wanting(request, tap) if request else ())
        return gating


def _probes_of(request: SiteRequest) -> Probes:
    reading = (state for tensor in request.tensors.values() for state in tensor.probes)
    return tuple(dict.fromkeys([*reading, *request.trace]))


class Launches:
    def __init__(
        self,
        guard: Guard,
        steps: Steps,
        counter: StepCounter,
        recorder: Recorder,
        sites: Sites,
        delivery: Delivery,
        reader: Worker,
        modules: Modules,
    ) -> None:
        self.backend = Backend(guard)
        self.guard = guard
        self.steps = steps
        self.counter = counter
        self.recorder = recorder
        self.sites = sites
        self.modules = modules
        self.thread = _Thread()
        self._reader = reader
        self._delivery = delivery
        self._pending: deque[PendingLaunch] = deque()

    def count(self, program: Program) -> None:
        """Call this once for each launch."""
        if program.counts_steps:
            self.counter.called(program.function, program.name, program.differentiates)
        else:
            self.steps.begin()
        for site in program.sites if not self.modules.names_only else ():
            if (asked := site.coverage.request) is not None and asked.name:
                self.recorder.count(asked.name)

    def returned(self, launch: Launch) -> None:
        suspected, self.thread.suspected = self.thread.suspected, None
        if suspected is not None and suspected.program is launch.program:
            suspected.launch = launch
            suspected.has_returned.set()

    def record_concrete(self, site: Site, tap: Tap, x: Any) -> None:
        gate = gate_vectors.gate_of(site.request, tap)
        if not (gate or site.probes):
            return
        on_cpu = next(iter(x.sharding.device_set)).platform == "cpu"
        if not x.is_fully_addressable:  # every host must launch the same programs
            gate = Abilities(self.steps, on_cpu, portable=True).planned_gate(site, tap)
        if gate:
            gate = gate if self.backend.is_portable(on_cpu) else gate_vectors.EVERYTHING
            self.thread.concrete = site, tap
            try:
                with compat.jit_enabled(), jax.transfer_guard("allow"), compat.no_mesh():
                    _record_concrete(x, tap.order, gate)
            finally:
                self.thread.concrete = None

    @property
    def is_backed_up(self) -> bool:
        return len(self._pending) >= MAX_PENDING

    def follow(self, launch: PendingLaunch, may_replay: bool) -> None:
        readings = launch.readings
        suspected = self.thread.suspected = Suspected(launch.program) if may_replay else None
        if suspected is not None:
            readings.launches[suspected] = None

        def collect(arrived: Callable[[bool], None], _lost: object) -> None:
            self._pending.append(launch)
            self._reader.submit(lambda: arrived(self._wait_for(launch)))

        def deliver(finished: bool) -> None:
            self._delivery.deliver(launch, finished)
            if not (readings.alarmed or readings.is_replayed):  # else the rules free it
                readings.launches.pop(suspected, None)

        self.recorder.await_result(launch.readings, collect, deliver, lambda _: deliver(False))

    def _wait_for(self, launch: PendingLaunch) -> bool:
        """Whether the launch has finished."""
        began = time.monotonic()
        try:
            while not (finished := launch.wait(1.0)) and not self.steps.closed:
                # A launch that has failed never says so.
                done = [later.points for later in list(self._pending)[1:] if later.wait(0)]
                late = time.monotonic() > began + OVERTAKEN_SECONDS
                if any(points is launch.points for points in done) or (done and late):
                    return launch.wait(1.0)
            return finished
        finally:
            self._pending.remove(launch)


class Dispatcher:
    """Supplies one program's gate vectors. It runs at every launch, so its idle path is short."""

    def __init__(self, launches: Launches, program: Program, target: Target, journal: Any) -> None:
        self._launches = launches
        self._program = program
        self._target = target
        self._journal = journal
        self._aval = compat.plain_aval([target.vector_words], np.int32)
        self.is_shared = any(point.site is _SHARED_TAP.visit.site for point in program.points)
        self.has_loss = any(point.tap.tensor == NOTE for point in program.points)
        self._idle: tuple[object, Any] = (None, None)
        self._gating = _Gating.of([], [])
        self._thread = _Thread()
        self.has_output = target.has_output

    def __call__(self, sharding: Any) -> Any:
        launches, program = self._launches, self._program
        if not (launches.steps.closed or sources.thread.in_own_work):
            with launches.guard:
                launches.count(program)
                is_asked = self.is_shared or any(site.coverage.request for site in program.sites)
                is_asked = is_asked or (self.has_loss and self._wants_loss())
                if is_asked and (gate_vector := self._open(sharding)) is not None:
                    return gate_vector
        self._thread.launch = 0
        if self._idle[0] is not sharding:
            self._idle = sharding, self._shut(sharding)
        return self._idle[1]

    def collect(self, output: jax.Array) -> None:
        """Takes the hidden output of the launch that this thread has just dispatched."""
        if number := self._thread.launch:
            with self._launches.guard:
                self._journal.receive_output(number, output)

    def _wants_loss(self) -> bool:
        return any(state.rule and needs_loss(state.rule) for state in self._launches.sites.due)

    def _shut(self, sharding: Any) -> Any:
        zeros = np.zeros(self._aval.shape, np.int32)
        with self._launches.guard:
            return self._put(sharding, zeros)
        with jax.transfer_guard("allow"):  # the launch needs its argument, whatever has failed
            return jax.make_array_from_callback(zeros.shape, sharding, lambda _: zeros)

    def _open(self, sharding: Any) -> Any:
        launches, points = self._launches, self._program.points
        recorder, plan = launches.recorder, launches.steps.plan
        if self.is_shared and (concrete := launches.thread.concrete):
            points = [replace(points[0], site=concrete[0], tap=concrete[1])]
        noting = _FOR_LOSS if self.has_loss and self._wants_loss() else None
        requests = [noting if p.tap.tensor == NOTE else p.site.coverage.request for p in points]
        if self.is_shared or requests != (gating := self._gating).asked:
            self._gating = gating = _Gating.of(points, requests)
        _, requests, gates, probes, unable = gating
        if unable:
            recorder.lose(None, UNABLE.format(self._program.name), unable)
        if not any(gates):
            return None
        for state in probes:
            state.seen = True
        if launches.is_backed_up:
            recorder.lose("stats", BACKED_UP, probes)
            return None
        local, room = len(sharding.addressable_devices), plan.queue_tensor_bytes
        if self._target.rows is None:
            number = self._journal.open(local, plan.queue_row_bytes // ROW_BYTES, room)
        else:
            number = self._thread.launch = self._journal.open(
                room, self._target.rows, self._tensors
            )
        gate_vector = self._put(sharding, np.array([number, 0, 0, *gates], np.int32))
        readings = recorder.open_readings()
        asked_of = self._program, points, requests, readings
        rules = (s.rule for s in launches.sites.due if s.rule and s.may_fire(readings.ref.step))
        held = not self.is_shared and any("replay" in rule.then for rule in rules)
        wait, take = partial(self._journal.wait, number), partial(self._journal.take, number)
        launches.follow(PendingLaunch(*asked_of, compat.devices_of(sharding), wait, take), held)
        return gate_vector

    @cached_property
    def _tensors(self) -> list[tuple[int, str]]:
        stored = (stored_as(point.aval) for point in self._program.points)
        return [(len(shape), read_as(dtype).name) for shape, dtype in stored]

    def _put(self, sharding: Any, words: Any) -> Any:
        rows, devices = [], []
        for partition, device in enumerate(compat.devices_of(sharding)):
            if device in sharding.addressable_devices:
                rows.append(words.copy())
                rows[-1][gate_vectors.DEVICE] = partition
                devices.append(device)
        return compat.put_each(self._aval, sharding, rows, devices)

"""Keeps references to the arguments of recent launches, for `replay` and a dump of the batch."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.lower.program import Program
from debug_agent.adapters.sdk import (
    ROOT,
    Guard,
    Held,
    Recorder,
    Rule,
    Sites,
    Stamp,
    StepReadings,
    TensorKey,
    WeakKeys,
)
from debug_agent.diagnosis.nonfinite.origin import LOSS

NOT_SEEN = "the launch's arguments could not be kept, as in the first call of a precompiled program"
DONATED = (
    "the program donates its arguments, so they are gone; run once without donation to replay it"
)
TOO_LARGE = "the launch's arguments, with those of launches still running, are over hold_bytes"


@dataclass(eq=False)
class HeldLaunch:
    program: Program
    arguments: Sequence[Any] | None = None
    missing_because: str = NOT_SEEN
    size: int = 0
    has_arguments: threading.Event = field(default_factory=threading.Event)


class _Dispatch(NamedTuple):
    """A launch that is being dispatched, until JAX shows us its arguments."""

    program: Program
    stamp: Stamp
    launch: HeldLaunch | None
    batch_bytes: int
    others: int = 0
    """How many other launches have come first: JAX may need one to shard each argument."""


class _Thread(threading.local):
    dispatch: _Dispatch | None = None


class Holding:
    def __init__(self, guard: Guard, sites: Sites, recorder: Recorder) -> None:
        self._guard = guard
        self._sites = sites
        self._recorder = recorder
        self._launches: WeakKeys[HeldLaunch, None] = WeakKeys()
        self._thread = _Thread()
        self._after_call = compat.AfterCall(self._called)

    def expect(self, program: Program, readings: StepReadings) -> HeldLaunch | None:
        """Call this as a launch is dispatched."""
        launch = kept = None
        if room := self._room(lambda rule: "replay" in rule.then):
            launch, size = HeldLaunch(program), program.argument_bytes
            if program.donates:
                launch.missing_because = DONATED
            elif size + sum(other.size for other in self._launches) > room:
                launch.missing_because = TOO_LARGE
            else:
                launch.size, kept = size, launch
                self._launches[launch] = None
            readings.launches[launch] = None
        for_dump = self._room(lambda rule: rule.watches_note(LOSS) and "dump" in rule.then)
        self._thread.dispatch = None
        if kept or (for_dump and program.batch):
            stamp = self._recorder.stamp(readings)
            self._thread.dispatch = _Dispatch(program, stamp, kept, for_dump)
            self._after_call.request()
        return launch

    def dispatched(self, arguments: Sequence[Any]) -> None:
        """Takes the flat arguments of the launch that this thread has just dispatched."""
        dispatch, self._thread.dispatch = self._thread.dispatch, None
        self._after_call.cancel()
        if dispatch is None:
            return
        expected = [getattr(aval, "shape", None) for aval in dispatch.program.argument_types]
        if [getattr(argument, "shape", ()) for argument in arguments] == expected:
            if dispatch.launch is not None:
                dispatch.launch.arguments = arguments
                dispatch.launch.has_arguments.set()
            _keep_batch(dispatch, arguments)
        elif dispatch.others < len(expected):
            self._thread.dispatch = dispatch._replace(others=dispatch.others + 1)
            self._after_call.request()

    @staticmethod
    def delivered(launch: HeldLaunch | None, readings: StepReadings) -> None:
        """Frees a healthy launch's arguments. The rules free the others after judging them."""
        if launch is not None and not (readings.alarmed or readings.is_replayed):
            readings.launches.pop(launch, None)
            launch.arguments, launch.size = None, 0

    def _room(self, wants: Callable[[Rule], bool]) -> int:
        step = self._recorder.readings.ref.step
        rules = (state.rule for state in self._sites.due if state.rule and state.may_fire(step))
        return max((rule.hold_bytes for rule in rules if wants(rule)), default=0)

    def _called(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        with self._guard:
            self.dispatched(jax.tree.leaves(compat.without_statics(function, args, kwargs)))


def _keep_batch(dispatch: _Dispatch, arguments: Sequence[Any]) -> None:
    readings = dispatch.stamp.readings
    for position, name in dispatch.program.batch.items():
        array = arguments[position]
        used = readings.batch_bytes + array.nbytes
        if used <= dispatch.batch_bytes and getattr(array, "is_fully_addressable", True):
            key = TensorKey(ROOT, "input", name, "forward", array.dtype.name, array.shape)
            call = sum(other.path == name for other, _, _ in readings.batch)
            readings.batch.append((key, call, Held(dispatch.stamp.columns, partial(_read, array))))
            readings.batch_bytes = used


def _read(array: Any) -> NDArray[Any]:
    with jax.transfer_guard("allow"):
        return np.asarray(array, order="C")


def size_of(avals: Sequence[Any]) -> int:
    arrays = (aval for aval in avals if isinstance(aval, jax.core.ShapedArray))
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in arrays)

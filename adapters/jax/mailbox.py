"""The host's end of the portable path. It has the same three methods as the native handler."""

import math
import threading
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from debug_agent.adapters.core import portable
from debug_agent.adapters.core.guard import Guard
from debug_agent.adapters.jax import tickets
from debug_agent.protos.summary import HAS_CHECKSUM, MEASURED, Summary

COUNTS = 5
"""Finite, NaN and zero values; the checksum; and whether the figures are float64."""
FIGURES = 12
"""Words for the six floats of `portable.reduce`."""

UNKNOWN_TAP = -1

_RECEIVED = (np.zeros((), np.int32),)


class Reading(NamedTuple):
    device: int
    tap: int
    time_ns: int
    place: list[int]
    """The replica, then the shard's offset, then its shape."""
    summary: bytes | None
    value: NDArray[Any] | None


@dataclass(frozen=True)
class Rows:
    """The rows that follow a ticket: a tap's number, its counts and figures, and its place."""

    start: int
    capacity: int
    rank: int

    @property
    def width(self) -> int:
        return 2 + COUNTS + FIGURES + 2 * self.rank

    @property
    def words(self) -> int:
        return (self.capacity + 1) * self.width  # the last row takes whatever does not fit


@dataclass
class _Launch:
    running: int
    rows: Rows
    tensors: list[tuple[int, bool]]
    """For each tap: the rank, and whether the dtype can be measured."""
    tickets: list[NDArray[np.int32]] = field(default_factory=list)
    values: dict[tuple[int, int], NDArray[Any]] = field(default_factory=dict)
    times: dict[tuple[int, int], int] = field(default_factory=dict)


class Mailbox:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._changed = threading.Condition()
        self._launches: dict[int, _Launch] = {}
        self._last = self._bytes = self._max_bytes = 0

    def open(
        self, devices: int, max_bytes: int, rows: Rows, tensors: list[tuple[int, bool]]
    ) -> int:
        with self._changed:
            self._last = number = self._last % (2**31 - 1) + 1
            self._max_bytes = max_bytes
            self._launches[number] = _Launch(devices, rows, tensors)
        return number

    def receive_tensor(self, head: Any, value: Any, timed: Any = None) -> tuple[Any, ...]:
        """Runs on a thread of XLA's, where an exception would fail the program."""
        with self._guard, self._changed:
            launch = self._launches.get(int(head[tickets.LAUNCH]))
            key = int(head[tickets.DEVICE]), int(head[tickets.ROWS])
            if launch is not None and timed is not None:
                launch.times[key] = time.time_ns()
            elif launch is not None and self._bytes + value.nbytes <= self._max_bytes:
                launch.values[key] = np.array(value, order="C")
                self._bytes += value.nbytes
        return _RECEIVED

    def receive_rows(self, ticket: Any) -> tuple[Any, ...]:
        with self._guard, self._changed:
            if (launch := self._launches.get(int(ticket[tickets.LAUNCH]))) is not None:
                used = launch.rows.start + int(ticket[tickets.ROWS]) * launch.rows.width
                launch.tickets.append(np.array(ticket[:used]))
                launch.running -= 1
                self._changed.notify_all()
        return _RECEIVED

    def wait(self, number: int, seconds: float, /) -> bool:
        with self._changed:
            launch = self._launches.get(number)
            return self._changed.wait_for(lambda: not (launch and launch.running), seconds)

    def take(self, number: int, /) -> tuple[list[Reading], dict[int, int]]:
        with self._changed:
            launch = self._launches.pop(number)
            self._bytes -= sum(value.nbytes for value in launch.values.values())
        readings, dropped, rows = [], 0, launch.rows
        for ticket in launch.tickets:
            dropped += max(int(ticket[tickets.ROWS]) - rows.capacity, 0)
            for slot, row in enumerate(
                ticket[rows.start :].reshape(-1, rows.width)[: rows.capacity]
            ):
                readings.append(_reading(launch, ticket, slot, row))
        return readings, {UNKNOWN_TAP: dropped} if dropped else {}


def _reading(launch: _Launch, ticket: NDArray[np.int32], slot: int, row: NDArray[Any]) -> Reading:
    tap, key = int(row[0]), (int(ticket[tickets.DEVICE]), slot)
    gate, (rank, measurable) = int(ticket[tickets.GATES + tap]), launch.tensors[tap]
    place = row[1 + COUNTS + FIGURES :][: 1 + 2 * rank].tolist()
    summary = None
    if gate & tickets.SUMMARY and measurable:
        summary = _summary(row[1:], math.prod(place[1 + rank :]), bool(gate & tickets.CHECKSUM))
    when = launch.times.get(key) or time.time_ns()
    return Reading(key[0], tap, when, place, summary, launch.values.get(key))


def _summary(words: NDArray[np.int32], numel: int, checksum: bool) -> bytes:
    if not numel:
        return Summary(0, flags=MEASURED | HAS_CHECKSUM * checksum).pack()
    figures = words[COUNTS : COUNTS + FIGURES].copy().view(np.float64 if words[4] else np.float32)
    return portable.finish(numel, [(words[: 3 + checksum].tolist(), figures[:6].tolist())]).pack()

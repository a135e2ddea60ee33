"""The portable path's host side. It has the native handler's `open`, `wait` and `take`."""

import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from debug_agent.adapters.jax.lower import gate_vectors
from debug_agent.adapters.sdk import DTYPES, Guard, portable
from debug_agent.protos import histogram
from debug_agent.protos.readings import READING
from debug_agent.protos.summary import HAS_CHECKSUM, LAYOUT, MEASURED, Summary

CHECKSUM_AT, IS_FLOAT64_AT, FIGURES_AT = 6, 7, 8
"""Where a summary's words lie. They start with the finite, NaN and zero counts, as int64."""
FIGURES = 12
"""Words for the six floats of `portable.reduce`."""
SUMMARY_WORDS = FIGURES_AT + FIGURES

UNKNOWN_TAP = -1

_RECEIVED = (np.zeros((), np.int32),)


class LaunchReadings(NamedTuple):
    rows: bytearray
    """Of type `READING`, with the tap's number as `slot` and the device's as `layout`."""
    places: dict[tuple[int, int], list[int]]
    """By tap and device: the replica, then the shard's offset, then its shape."""
    copies: dict[int, NDArray[Any]]
    """By position in `rows`."""
    dropped: dict[int, int]
    """By tap, how many readings found no room."""
    cells: dict[int, bytes]
    """By position in `rows`: what follows the summary in a packed histogram."""
    failed: bool = False


@dataclass(frozen=True)
class Rows:
    """The rows after a gate vector: a tap's index, its statistics, and where its shard lies."""

    start: int
    capacity: int
    rank: int
    has_histograms: bool = False
    """If any tap makes one, each row has room for the counts, after its statistics."""

    @property
    def place_at(self) -> int:
        return 1 + SUMMARY_WORDS + portable.CELLS * self.has_histograms

    @property
    def width(self) -> int:
        return self.place_at + 2 * (1 + 2 * self.rank)

    @property
    def words(self) -> int:
        return (self.capacity + 1) * self.width  # the last row takes whatever does not fit


@dataclass
class _OpenLaunch:
    rows: Rows
    tensors: list[tuple[int, str]]
    """For each tap: the rank, and the dtype as it is read."""
    output: Any = None
    """The hidden output, once the launch is dispatched. Each device holds its own rows."""
    values: dict[tuple[int, int], NDArray[Any]] = field(default_factory=dict)
    times: dict[tuple[int, int], int] = field(default_factory=dict)


class HostReceiver:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._changed = threading.Condition()
        self._launches: dict[int, _OpenLaunch] = {}
        self._last = self._bytes = self._max_bytes = 0

    def open(self, max_bytes: int, rows: Rows, tensors: list[tuple[int, str]]) -> int:
        with self._changed:
            self._last = number = self._last % (2**31 - 1) + 1
            self._max_bytes = max_bytes
            self._launches[number] = _OpenLaunch(rows, tensors)
        return number

    def receive_tensor(self, head: Any, value: Any, timed: Any = None) -> tuple[Any, ...]:
        """Runs on a thread of XLA's, where an exception would fail the program."""
        with self._guard, self._changed:
            launch = self._launches.get(int(head[gate_vectors.LAUNCH]))
            key = int(head[gate_vectors.DEVICE]), int(head[gate_vectors.ROWS])
            if launch is not None and timed is not None:
                launch.times[key] = time.time_ns()
            elif launch is not None and self._bytes + value.nbytes <= self._max_bytes:
                launch.values[key] = np.array(value, order="C")
                self._bytes += value.nbytes
        return _RECEIVED

    def receive_output(self, number: int, output: jax.Array) -> None:
        """Runs on the program's thread, and leaves the array on its devices."""
        with self._changed:
            if (launch := self._launches.get(number)) is not None:
                launch.output = output
                self._changed.notify_all()

    def wait(self, number: int, seconds: float, /) -> bool:
        """Waits up to `seconds` for the dispatch, then without limit for the device. 0 polls."""
        with self._changed:
            if (launch := self._launches.get(number)) is None:
                return True
            self._changed.wait_for(lambda: launch.output is not None, seconds)
        if launch.output is None:
            return False
        with suppress(jax.errors.JaxRuntimeError):  # the program meets that error itself
            if not (seconds or launch.output.is_ready()):
                return False
            launch.output.block_until_ready()
        return True

    def take(self, number: int, /) -> LaunchReadings:
        with self._changed:
            launch = self._launches.pop(number)
            self._bytes -= sum(value.nbytes for value in launch.values.values())
        readings: list[tuple[object, ...]] = []
        places, copies, cells, dropped, rows = {}, {}, {}, 0, launch.rows
        vectors = _fetch(launch.output)
        for vector in vectors or ():
            device = int(vector[gate_vectors.DEVICE])
            dropped += max(int(vector[gate_vectors.ROWS]) - rows.capacity, 0)
            table = vector[rows.start :].reshape(-1, rows.width)
            for n, row in enumerate(table[: min(vector[gate_vectors.ROWS], rows.capacity)]):
                tap = int(row[0])
                rank, dtype = launch.tensors[tap]
                place = row[rows.place_at :].view(np.int64)[: 1 + 2 * rank].tolist()
                places[tap, device] = place
                gate = int(vector[gate_vectors.GATES + tap]) if dtype in DTYPES else 0
                summary = _summary(row[1:], math.prod(place[1 + rank :]), gate)
                if gate & gate_vectors.HISTOGRAM:
                    counts = row[1 + SUMMARY_WORDS : rows.place_at].view(np.uint32)
                    by_value = histogram.counts_by_value(dtype)
                    packed = histogram.pack(summary, counts, by_value=by_value)
                    summary, cells[len(readings)] = Summary.unpack(packed), packed[LAYOUT.size :]
                if (device, n) in launch.values:
                    unpadded = launch.values[device, n][tuple(map(slice, place[1 + rank :]))]
                    copies[len(readings)] = np.asarray(unpadded, order="C")
                when = launch.times.get((device, n)) or time.time_ns()
                readings.append((tap, device, 0, 0, 0, 0, when, summary))
        data = bytearray(np.array(readings, READING).tobytes())
        lost = {UNKNOWN_TAP: dropped} if dropped else {}
        return LaunchReadings(data, places, copies, lost, cells, failed=vectors is None)


def _fetch(output: jax.Array | None) -> list[NDArray[np.int32]] | None:
    """Each local device's vector; None if the launch failed."""
    if output is None:
        return None
    try:
        with jax.transfer_guard("allow"):
            return list(jax.device_get([shard.data for shard in output.addressable_shards]))
    except jax.errors.JaxRuntimeError:
        return None


def _summary(words: NDArray[np.int32], numel: int, gate: int) -> Summary:
    checksum = bool(gate & gate_vectors.CHECKSUM)
    if not gate & gate_vectors.SUMMARY:
        return Summary(numel)
    if not numel:
        return Summary(0, flags=MEASURED | HAS_CHECKSUM * checksum)
    counts = words[:CHECKSUM_AT].view(np.int64).tolist() + [int(words[CHECKSUM_AT])] * checksum
    figures = words[FIGURES_AT:SUMMARY_WORDS].view("f8" if words[IS_FLOAT64_AT] else "f4")
    return portable.finish(numel, [(counts, figures[:6].tolist())])

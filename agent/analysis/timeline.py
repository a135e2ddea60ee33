"""A run as a Perfetto trace: a process for each rank, with its steps, spans and events.

The few messages of perfetto_trace.proto that this takes are encoded here, by field number.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from debug_agent.agent.store.reader import Store

_BEGIN, _END, _INSTANT = 1, 2, 3
_TRACKS = {
    "execution": "executions",
    "compilation": "compilations",
    "graph_break": "graph breaks",
    "rule": "rule firings",
    "config": "config edits",
}

_PROCESSES = """
    SELECT rank, attempt, min(host) AS host FROM (
        SELECT rank, attempt, host, step FROM spans
        UNION ALL SELECT rank, attempt, host, step FROM events
    ) WHERE {condition} GROUP BY ALL ORDER BY ALL
"""
_STEPS = """
    SELECT 'steps' AS track, 'step ' || step AS name, min(start_ns) AS start,
        max(start_ns + duration_ns) - start AS duration, step
    FROM spans WHERE {condition} GROUP BY step ORDER BY start, duration DESC
"""
_SPANS = """
    SELECT 'thread ' || coalesce(thread, '') AS track, site AS name, start_ns AS start,
        duration_ns AS duration, step, phase
    FROM spans WHERE {condition} ORDER BY track, start, duration DESC, seq
"""
# An event's time is its end. Repeats of a compilation, execution or graph break are stored later,
# as a count and a total time, so they are drawn as an instant and not as a slice.
_EVENTS = """
    SELECT kind AS track,
        coalesce(cause, kind) || if(repeats, ' (' || count || ' more)', '') AS name,
        CASE WHEN NOT repeats THEN duration_ns END AS duration,
        epoch_us(time) * 1000 - coalesce(duration, 0) AS start,
        step, count, CASE WHEN repeats THEN duration_ns END AS total_ns,
        message, site, frames, graph, details
    FROM (
        SELECT *, kind IN ('execution', 'compilation', 'graph_break')
            AND (count > 1 OR seq > min(seq) OVER equal) AS repeats
        FROM events
        WINDOW equal AS (PARTITION BY rank, attempt, config, kind, cause, message, frames, graph)
    ) WHERE {condition} ORDER BY track, start, duration DESC, seq
"""


@dataclass(frozen=True)
class Process:
    rank: int
    attempt: int
    host: str

    def __str__(self) -> str:
        attempt = f", attempt {self.attempt}" if self.attempt else ""
        return f"rank {self.rank}{attempt} on {self.host}"


class Timeline:
    def __init__(self, store: Store, run: str, condition: str = "true") -> None:
        """`condition` is SQL over `step` and `rank`."""
        self._store, self._run, self._condition = store, run, condition
        found = store.query(_PROCESSES.format(condition=condition), run=run)
        self.processes = [Process(**row) for row in found.to_pylist()]
        self.spans = self.events = 0
        """How many spans and events have been written."""

    def write(self, file: IO[bytes], progress: Callable[[Process], None] = lambda _: None) -> None:
        uuids = itertools.count(1)
        for pid, process in enumerate(self.processes, 1):
            progress(process)
            parent = next(uuids)
            described = _field(1, pid) + _field(6, str(process))  # ProcessDescriptor
            file.write(_packet(_field(60, _field(1, parent) + _field(3, described))))
            steps, spans, events = (self._read(sql, process) for sql in (_STEPS, _SPANS, _EVENTS))
            self.spans += len(spans)
            self.events += len(events)
            batches = (b for table in (steps, spans, events) for b in table.to_batches(10_000))
            rows = (row for batch in batches for row in batch.to_pylist())
            for name, slices in itertools.groupby(rows, lambda row: row.pop("track")):
                file.writelines(_track(_TRACKS.get(name, name), parent, uuids, slices))

    def _read(self, sql: str, process: Process) -> pa.Table:
        own = f"({self._condition}) AND rank = {process.rank:d} AND attempt = {process.attempt:d}"
        return self._store.query(sql.format(condition=own), run=self._run)


def _track(
    name: str, parent: int, uuids: Iterator[int], rows: Iterable[dict[str, Any]]
) -> Iterator[bytes]:
    """Encodes one track. `rows` are sorted by start time, and then longest first.

    Perfetto pairs an end with the latest begin, so a slice that overlaps another without being
    inside it goes on a further lane of the same name.
    """
    lanes: dict[int, list[int]] = {}  # by uuid, the ends of the open slices
    for row in rows:
        label, start, duration = row.pop("name"), row.pop("start"), row.pop("duration")
        end = start + max(duration or 0, 0)
        for uuid, ends in lanes.items():
            while ends and ends[-1] <= start:
                yield _event(ends.pop(), uuid, _END)
        lane = next((u for u, ends in lanes.items() if not ends or end <= ends[-1]), None)
        if lane is None:
            lanes[lane := next(uuids)] = []
            yield _packet(_field(60, _field(1, lane) + _field(2, name) + _field(5, parent)))
        if duration is not None:
            lanes[lane].append(end)
        kind = _INSTANT if duration is None else _BEGIN
        yield _event(start, lane, kind, _field(23, label) + _annotations(row))
    for uuid, ends in lanes.items():
        yield from (_event(end, uuid, _END) for end in reversed(ends))


def _annotations(values: Mapping[str, str | int | None]) -> bytes:
    """TrackEvent.debug_annotations: name, and string_value or int_value."""
    return b"".join(
        _field(4, _field(10, name) + _field(6 if isinstance(value, str) else 4, value))
        for name, value in values.items()
        if value is not None
    )


def _event(time: int, uuid: int, kind: int, rest: bytes = b"") -> bytes:
    """TracePacket.timestamp and .track_event, which has type and track_uuid."""
    return _packet(_field(8, time) + _field(11, _field(9, kind) + _field(11, uuid) + rest))


def _packet(fields: bytes) -> bytes:
    """Trace.packet, with a trusted_packet_sequence_id."""
    return _field(1, fields + _field(10, 1))


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value % 2**64)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)

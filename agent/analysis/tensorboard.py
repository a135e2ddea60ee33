"""Writes a run's statistics and numeric notes as TensorBoard scalars, a folder for each rank."""

import heapq
import itertools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from debug_agent.agent.analysis import series
from debug_agent.agent.errors import AgentError
from debug_agent.agent.store.layout import slug
from debug_agent.agent.store.reader import Store

try:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError as error:
    raise AgentError(
        f"the export needs TensorBoard ({error}); pip install 'ml-debug-agent[tensorboard]'"
    ) from None

_FILE = "events.out.tfevents.{}.debug-agent"

Point = tuple[int, float, str, float]
"""Step, Unix time, tag and value."""


@dataclass(frozen=True)
class Written:
    rank: int
    file: Path
    scalars: int


@dataclass(frozen=True)
class Export:
    store: Store
    run: str
    sites: Sequence[str]
    stats: Sequence[str]
    condition: str = "true"
    """SQL on `step` and `rank`."""

    def write(self, directory: Path, progress: Callable[[str], None]) -> list[Written]:
        """Replaces an earlier export of the same ranks."""
        is_plain = re.fullmatch(r"\w[\w.-]{0,99}", self.run, re.ASCII)
        folder = directory / (self.run if is_plain else slug(self.run))
        sql = f"""
            SELECT rank FROM stats WHERE {self.condition}
            UNION SELECT rank FROM notes WHERE {self.condition} ORDER BY rank
        """
        written = []
        for rank in self.store.query(sql, run=self.run)["rank"].to_pylist():
            progress(f"rank {rank}: reading")
            condition = f"{self.condition} AND rank = {rank}"
            points: Iterator[tuple[int, float, str, float]] = iter(
                heapq.merge(self._notes(condition), self._statistics(condition), key=_step)
            )
            if (first := next(points, None)) is not None:
                points = itertools.chain([first], points)
                written.append(_save(folder / f"rank-{rank}", rank, points, progress))
        return written

    def _statistics(self, condition: str) -> Iterator[Point]:
        sql = f"""
            SELECT *, epoch(time) AS seconds FROM ({series.by_step(condition)})
            WHERE phase != 'recompute' ORDER BY step, seq
        """
        for row in _rows(self.store.query(sql, {"sites": list(self.sites)}, run=self.run)):
            tensor = f"{row['tensor']}.{row['path']}" if row["path"] else row["tensor"]
            for stat in self.stats:
                value = math.nan if row[stat] is None else row[stat]
                yield row["step"], row["seconds"], f"{row['site']}/{tensor}/{stat}", value

    def _notes(self, condition: str) -> Iterator[Point]:
        sql = f"""
            SELECT step, epoch(max(time)) AS seconds, key, arg_max(number, (attempt, seq)) AS number
            FROM notes WHERE number IS NOT NULL AND {condition} GROUP BY step, key ORDER BY step
        """
        for row in _rows(self.store.query(sql, run=self.run)):
            yield row["step"], row["seconds"], f"notes/{row['key']}", row["number"]


def _step(point: Point) -> int:
    return point[0]


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(max_chunksize=10_000):
        yield from batch.to_pylist()


def _save(
    folder: Path, rank: int, points: Iterable[Point], progress: Callable[[str], None]
) -> Written:
    # A running TensorBoard moves on to a later file name, and never reads a file again.
    now = time.time_ns()
    target, draft, count = folder / _FILE.format(now), folder / f".{now}.draft", 0
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("xb") as file:
            writer = RecordWriter(file)
            writer.write(
                Event(wall_time=now / 1e9, file_version="brain.Event:2").SerializeToString()
            )
            restart = Event(wall_time=now / 1e9, session_log=SessionLog(status=SessionLog.START))
            writer.write(restart.SerializeToString())
            for step, group in itertools.groupby(points, key=_step):
                progress(f"rank {rank}: step {step}")
                event = Event(step=step)
                for _, seconds, tag, value in group:
                    event.wall_time = seconds
                    event.summary.value.add(tag=tag, simple_value=value)
                    count += 1
                writer.write(event.SerializeToString())
        earlier = list(folder.glob(_FILE.format("*")))
        draft.replace(target)
        for path in earlier:
            path.write_bytes(b"")  # a TensorBoard that is reading it stalls if it disappears
    finally:
        draft.unlink(missing_ok=True)
    return Written(rank, target, count)

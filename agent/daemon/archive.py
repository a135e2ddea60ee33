"""Writes loads to the store, and compacts its files. It blocks; call it from one thread."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby

from debug_agent.agent.config import schema
from debug_agent.agent.daemon.load import Arrival, Load
from debug_agent.agent.daemon.tabulate import tabulate
from debug_agent.agent.store.writer import Delivery, RunWriter, StoreWriter

Attempts = dict[tuple[str, str, int], int]
"""Attempt numbers, by run, stream and rank."""


class Archive:
    def __init__(self, store: StoreWriter) -> None:
        self._store = store
        self._runs: dict[str, RunWriter] = {}

    def write(self, load: Load, settings: schema.Store) -> Attempts:
        """Skips rows that are already stored, so writing a load again is safe."""
        self._store.mark()
        self._store.restore()
        for config_hash, text in load.configs.items():
            self._store.keep_config(config_hash, text)
        by_run: defaultdict[str, list[Arrival]] = defaultdict(list)
        for arrival in load.arrivals:
            by_run[arrival.run].append(arrival)
        found: Attempts = {}
        for run, arrivals in by_run.items():
            if run not in self._runs:
                self._runs[run] = RunWriter(self._store, run)
            (writer := self._runs[run]).finish()
            attempts = writer.attempts((arrival.process, arrival.rank) for arrival in arrivals)
            for arrival in arrivals:
                for steps in arrival.firings:
                    writer.protect(steps)
            writer.store(list(_deliveries(writer, arrivals, attempts)), settings.max_bytes)
            found |= {(run, *process): attempt for process, attempt in attempts.items()}
        return found

    def tidy(self, settings: schema.Store, live: Collection[str]) -> None:
        self._store.mark()
        if self._store.files.is_local:  # object stores bill each request; `write` checks anyway
            self._store.restore()
        for run, writer in list(self._runs.items()):
            writer.finish()
            if settings.compact:
                writer.compact(settings.max_bytes)
            if writer.sweep(settings.keep_replaced) and run not in live:
                del self._runs[run]

    def close(self) -> None:
        """Deletes files that compaction replaced, so other Parquet readers see no duplicates."""
        for writer in self._runs.values():
            writer.finish()
            writer.sweep(0)


def _deliveries(
    writer: RunWriter, arrivals: Sequence[Arrival], attempts: Mapping[tuple[str, int], int]
) -> Iterator[Delivery]:
    # After a restart, a batch may come both from the spool and from its process.
    once = {(arrival.stream, arrival.sequence): arrival for arrival in reversed(arrivals)}
    ordered = [once[key] for key in sorted(once)]
    for name in {name for arrival in ordered for name in arrival.tables}:
        new = [
            arrival
            for arrival in ordered
            if name in arrival.tables
            and (name == "dumps" or arrival.sequence > writer.stored(name, arrival.stream))
        ]
        if not new:
            continue
        constants: dict[str, Sequence[object]] = {
            "run": [arrival.run for arrival in new],
            "host": [arrival.host for arrival in new],
            "rank": [arrival.rank for arrival in new],
            "attempt": [attempts[arrival.process, arrival.rank] for arrival in new],
            "id": [f"{arrival.stream[:16]}-{arrival.sequence}" for arrival in new],
        }
        table, start = tabulate([arrival.tables[name] for arrival in new], constants), 0
        by_stream = [list(group) for _, group in groupby(new, lambda arrival: arrival.stream)]
        for members in [[dump] for dump in new] if name == "dumps" else by_stream:
            last, count = members[-1], sum(arrival.tables[name].count for arrival in members)
            yield Delivery(
                last.stream, last.sequence, {name: table.slice(start, count)}, last.tensor
            )
            start += count

"""Writes one node's share of a store. Everything here blocks; call it from one thread."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from debug_agent.agent.errors import StoreError
from debug_agent.agent.store import layout
from debug_agent.agent.store.files import Files
from debug_agent.agent.store.ledger import Intent, Ledger, Marks, read_ledgers
from debug_agent.agent.store.quota import Part, Quota
from debug_agent.agent.store.schemas import dropped_event
from debug_agent.agent.store.staging import Staging


@dataclass(frozen=True)
class Delivery:
    """The rows of one batch. For a dump, `tensor` is its finished file in the staging directory."""

    stream: str
    sequence: int
    tables: dict[str, pa.Table]
    tensor: Path | None = None


class StoreWriter:
    def __init__(self, url: str, node: str) -> None:
        self.files = Files(url)
        self.node = node
        try:
            exists = layout.check_format(self.files)
            self.staging = Staging(self.files, node)
            if not exists:
                self.staging.put(layout.MARKER, layout.marker())
        except OSError as error:
            raise StoreError(
                f"cannot write the store at {url}: {error}; set [store] url to a writable place"
            ) from None

    def keep_config(self, config_hash: str, text: str) -> None:
        self.staging.put(layout.config_file(config_hash), text.encode())


@dataclass
class _Commit:
    """Files that are ready. A failure leaves the rest of the work here for the next try."""

    victims: list[Part] = field(default_factory=list)
    moves: list[tuple[Path, str, Part | None]] = field(default_factory=list)


class RunWriter:
    def __init__(self, store: StoreWriter, run: str) -> None:
        self._store = store
        self._files = store.files
        self._directory = layout.run_directory(run)
        self._ledger = read_ledgers(self._files, self._directory).get(store.node) or Ledger(run=run)
        self._ledger.recover(self._files)
        self._quota = Quota(self._files, self._directory, store.node)
        self._commit: _Commit | None = None

    def attempt(self, stream: str, rank: int) -> int:
        """How many other processes, on any node, were this rank before this one."""
        key, own = f"{stream}/{rank}", self._ledger.attempts
        if key not in own:
            known = dict(own)
            for ledger in read_ledgers(self._files, self._directory).values():
                known |= ledger.attempts
            earlier = [number for other, number in known.items() if other.endswith(f"/{rank}")]
            own[key] = known.get(key, max(earlier, default=-1) + 1)
        return own[key]

    def store(self, deliveries: Sequence[Delivery], max_bytes: int) -> None:
        """Makes the rows durable, leaving out those that are. After a failure, call it again."""
        self._finish()
        self._prepare(deliveries, max_bytes)
        self._finish()
        for delivery in deliveries:
            if delivery.tensor is not None:
                delivery.tensor.unlink(missing_ok=True)  # it had been stored before

    def _prepare(self, deliveries: Sequence[Delivery], max_bytes: int) -> None:
        # The random part keeps files apart even if a ledger is lost, or two nodes share a name.
        stem = f"{self._store.node}-{self._ledger.commits:08}-{os.urandom(3).hex()}"
        commit = _Commit()
        rows: defaultdict[str, list[pa.Table]] = defaultdict(list)
        marks: defaultdict[str, Marks] = defaultdict(dict)
        for delivery in deliveries:
            for name, table in delivery.tables.items():
                if delivery.sequence <= self._ledger.marks.get(name, {}).get(delivery.stream, 0):
                    continue
                if name == "dumps" and delivery.tensor is not None:
                    path = (
                        f"{self._directory}/{layout.TENSORS}/{stem}-{len(rows[name])}.safetensors"
                    )
                    commit.moves.append((delivery.tensor, path, None))
                    table = table.set_column(table.column_names.index("file"), "file", [[path]])
                rows[name].append(table)
                marks[name][delivery.stream] = delivery.sequence
        if not rows:
            return
        self._stage_tables(commit, stem, rows, max_bytes)
        self._ledger.commits += 1
        self._ledger.intents = {
            part.table: Intent(file=part.path, marks=marks[part.table])
            for _, _, part in commit.moves
            if part is not None
        }
        self._commit = commit

    def _stage_tables(
        self, commit: _Commit, stem: str, rows: dict[str, list[pa.Table]], max_bytes: int
    ) -> None:
        tensors = list(commit.moves)
        written: list[Path] = []

        def stage(name: str) -> int:
            written.append(staged := self._store.staging.new_path())
            pq.write_table(pa.concat_tables(rows[name]), staged, compression="zstd")
            own = tensors if name == "dumps" else []
            size = sum(path.stat().st_size for path in (staged, *(move[0] for move in own)))
            part = Part(name, f"{self._directory}/{name}/{stem}.parquet", size, [m[1] for m in own])
            commit.moves.append((staged, part.path, part))
            return size

        try:
            incoming = sum(stage(name) for name in rows if name != "events")
            commit.victims = list(self._quota.victims(incoming, max_bytes))
            beside = next(iter(rows.values()))[-1]
            if events := rows.get("events", []) + self._eviction_events(commit.victims, beside):
                rows["events"] = events
                stage("events")
        except BaseException:
            for path in written:
                path.unlink(missing_ok=True)
            raise

    def _eviction_events(self, victims: list[Part], beside: pa.Table) -> list[pa.Table]:
        lost: Counter[str] = Counter()
        for part in victims:
            lost[part.table] += part.rows(self._files)
        why = "records of the table {} were removed to stay within [store] max_bytes"
        return [
            dropped_event(beside, t, n, f"the oldest {n} {why.format(t)}") for t, n in lost.items()
        ]

    def _finish(self) -> None:
        if (commit := self._commit) is None:
            return
        self._ledger.updated = time.time()
        ledger_path = f"{self._directory}/{layout.NODES}/{self._store.node}.json"
        self._store.staging.put(ledger_path, self._ledger.model_dump_json().encode())
        while commit.victims:
            commit.victims[-1].remove(self._files)
            self._quota.forget(commit.victims.pop())
        while commit.moves:
            staged, path, part = commit.moves[0]
            self._files.publish(staged, path)
            del commit.moves[0]
            if part is not None:
                self._quota.add(part)
                self._ledger.settle(part.table)
        self._commit = None

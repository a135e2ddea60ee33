"""Writes one node's share of a store. Everything here blocks; call it from one thread."""

import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from debug_agent.agent.errors import StoreError
from debug_agent.agent.store import compaction, layout
from debug_agent.agent.store.commit import Commit
from debug_agent.agent.store.files import Files, Unreachable
from debug_agent.agent.store.ledger import Intent, Ledger, Marks, Steps, read_ledgers
from debug_agent.agent.store.parts import PartName
from debug_agent.agent.store.quota import Part, Quota
from debug_agent.agent.store.schemas import SCHEMAS, dropped_event
from debug_agent.agent.store.staging import Staging

log = logging.getLogger("debug_agent.store")

MAX_CONFIGS = 32
RULE_DUMPS = "dumps.rule"
"""The ledger's key for dumps taken by rules. They go in separate files, so are tracked apart."""


@dataclass(frozen=True)
class Delivery:
    """One stream's rows, up to batch `sequence`. For a dump, `tensor` is its completed file."""

    stream: str
    sequence: int
    tables: dict[str, pa.Table]
    tensor: Path | None = None


class StoreWriter:
    def __init__(self, url: str, node: str) -> None:
        self.files = Files(url)
        self.node = node
        self._marked = False
        self._configs: dict[str, str] = {}
        """Recent configs by hash, kept to be written again if the store is deleted."""
        try:
            self.staging = Staging(self.files, node)
            self.mark()
        except Unreachable as error:  # an agent that restarts during an outage must go on
            log.warning("cannot reach the store at %s yet: %s", url, error)
        except OSError as error:
            raise StoreError(
                f"cannot write the store at {url}: {error}; set [store] url to a writable place"
                + ("" if self.files.is_local else ", and check the bucket and the keys")
            ) from None

    def mark(self) -> None:
        if not (self._marked or layout.check_format(self.files)):
            self.staging.put(layout.MARKER, layout.marker())
        self._marked = True

    def restore(self) -> None:
        """Makes the store again if somebody has deleted it."""
        if self._marked and not self.files.exists(layout.MARKER):
            for config_hash, text in self._configs.items():
                self.staging.put(layout.config_file(config_hash), text.encode())
            self.staging.put(layout.MARKER, layout.marker())
            log.warning("the store at %s was deleted, and has been made again", self.files.url)

    def keep_config(self, config_hash: str, text: str) -> None:
        self.staging.put(layout.config_file(config_hash), text.encode())
        self._configs.pop(config_hash, None)
        self._configs[config_hash] = text
        if len(self._configs) > MAX_CONFIGS:
            del self._configs[next(iter(self._configs))]


class RunWriter:
    def __init__(self, store: StoreWriter, run: str) -> None:
        self._store = store
        self._files = store.files
        self._directory = layout.run_directory(run)
        self._ledger = read_ledgers(self._files, self._directory).get(store.node) or Ledger(run=run)
        self._ledger.recover(self._files)
        self._quota = Quota(self._files, self._directory, store.node)
        self._id = os.urandom(3).hex()
        self._commit: Commit | None = None
        self._ledger_path = f"{self._directory}/{layout.NODES}/{store.node}.json"
        self._deleted: Counter[str] = Counter()
        """By table, rows that somebody has deleted, and that no event counts yet."""

    def attempts(self, processes: Iterable[tuple[str, int]]) -> dict[tuple[str, int], int]:
        """The attempt of each (stream, rank): how many processes had that rank before it.

        Only processes that are already in a ledger count, so numbers follow the order of reaching
        the store. A host that was cut off numbers its processes after those that replaced them.
        """
        keys, own = {(s, rank): f"{s}/{rank}" for s, rank in processes}, self._ledger.attempts
        if new := [key for key in keys.values() if key not in own]:
            known = dict(own)
            for ledger in read_ledgers(self._files, self._directory).values():
                known |= ledger.attempts
            for key in new:
                rank = key[key.rindex("/") :]
                earlier = [number for other, number in known.items() if other.endswith(rank)]
                own[key] = known.setdefault(key, max(earlier, default=-1) + 1)
        return {process: own[key] for process, key in keys.items()}

    def stored(self, table: str, stream: str) -> int:
        """The stream's last batch whose rows for the table are stored, as of the last `finish`."""
        return self._ledger.marks.get(table, {}).get(stream, 0)

    def protect(self, steps: Steps) -> None:
        """Marks these steps as a firing's, so that the quota keeps their statistics longer."""
        self._ledger.add_firing(steps)

    def store(self, deliveries: Sequence[Delivery], max_bytes: int) -> None:
        """Makes the rows durable, skipping those already stored. Safe to retry after a failure."""
        self.finish()
        if self._quota.parts and not self._files.exists(self._ledger_path):
            self._count_deleted()
        commit = Commit(self._files, self._store.staging, self._directory)
        try:
            self._prepare(commit, deliveries, max_bytes)
        except BaseException:
            commit.abandon()
            raise
        if commit.moves:
            self._commit, self._ledger.updated = commit, time.time()
            self._deleted.clear()
            self._carry_out(commit)

    def compact(self, max_bytes: int) -> None:
        self.finish()
        for table in SCHEMAS:
            while parts := compaction.choose(self._quota.parts, table, max_bytes):
                commit = Commit(self._files, self._store.staging, self._directory)
                try:
                    commit.merge(parts)
                except BaseException as error:
                    commit.abandon()
                    if not isinstance(error, FileNotFoundError | ValueError | pa.ArrowException):
                        raise
                    log.warning("leaving a file out of compaction: %s", error)
                    # An input is gone or damaged. Without `commits`, this file and older files are
                    # never chosen again.
                    parts[-1].commits = ()
                    break
                self._commit = commit
                self._carry_out(commit)

    def sweep(self, grace: float) -> bool:
        """Removes what was replaced at least `grace` seconds ago. True if nothing is left to do."""
        for path, since in list(self._quota.replaced.items()):
            if time.monotonic() - since >= grace:
                self._files.remove(path)
                del self._quota.replaced[path]
        return not self._quota.replaced and self._commit is None

    def finish(self) -> None:
        """Carries out the commit that a failure has cut short, unless its files were deleted."""
        if (commit := self._commit) is None:
            return
        if all(staged.exists() for staged, _, _ in commit.moves):
            self._carry_out(commit)
        else:
            self._give_up(commit)

    def _carry_out(self, commit: Commit) -> None:
        self._store.staging.put(self._ledger_path, self._ledger.model_dump_json().encode())
        while commit.moves:
            staged, path, part = commit.moves[0]
            self._files.publish(staged, path)
            del commit.moves[0]
            if part is not None:
                self._quota.add(part)
                self._ledger.settle(part.path)
        while commit.replaced:
            self._quota.forget(part := commit.replaced.pop())
            self._quota.replaced[part.path] = time.monotonic()
        while commit.victims:
            for path in self._files_of(commit.victims[-1]):
                self._files.remove(path)
                self._quota.replaced.pop(path, None)
            self._quota.forget(commit.victims.pop())
        self._commit = None

    def _give_up(self, commit: Commit) -> None:
        """Drops a commit whose staged files are gone. The next `store` writes its rows again."""
        self._ledger.recover(self._files)
        self._count_deleted()
        commit.abandon()
        self._commit = None

    def _count_deleted(self) -> None:
        """Forgets the files that are gone, which would otherwise use up the quota."""
        left = Quota(self._files, self._directory, self._store.node)
        kept = {part.path for part in left.parts}.union(left.replaced)
        for part in self._quota.parts:
            if part.path not in kept:
                self._deleted[part.table] += part.rows(self._files)
        self._quota = left
        if self._deleted:
            log.warning("what was stored of run %r was deleted; storing goes on", self._ledger.run)

    def _prepare(self, commit: Commit, deliveries: Sequence[Delivery], max_bytes: int) -> None:
        rows: defaultdict[str, list[tuple[pa.Table, Path | None]]] = defaultdict(list)
        marks: defaultdict[str, Marks] = defaultdict(dict)
        for delivery in deliveries:
            for key, table in delivery.tables.items():
                if key == "dumps" and table["rule"][0].as_py():
                    key = RULE_DUMPS
                stream = delivery.stream
                if delivery.sequence > marks[key].get(stream, self.stored(key, stream)):
                    rows[key].append((table, delivery.tensor))
                    marks[key][stream] = delivery.sequence
        if not rows:
            return
        beside, name, parts = next(iter(rows.values()))[-1][0], self._next_name(), {}
        events = [table for table, _ in rows.pop("events", [])]
        why = "records of the table {} were deleted from the store while the run went on"
        events += [
            dropped_event(beside, t, n, f"{n} {why.format(t)}") for t, n in self._deleted.items()
        ]
        for key, members in sorted(rows.items()):
            if key == RULE_DUMPS:
                parts[key] = commit.add_dumps(self._next_name()._replace(rule=True), members)
            elif key == "dumps":
                parts[key] = commit.add_dumps(name, members)
            else:
                parts[key] = commit.add(key, name, [table for table, _ in members])
        if events := events + self._evict(commit, parts.values(), max_bytes, beside):
            parts["events"] = commit.add("events", name, events)
        intents = {key: Intent(file=part.path, marks=marks[key]) for key, part in parts.items()}
        if commit.victims:
            intents["events"].removes = [p for part in commit.victims for p in self._files_of(part)]
        self._ledger.intents = intents

    def _next_name(self) -> PartName:
        number = self._ledger.commits
        self._ledger.commits += 1
        return PartName(self._store.node, self._id, number, number)

    def _evict(
        self, commit: Commit, incoming: Iterable[Part], max_bytes: int, beside: pa.Table
    ) -> list[pa.Table]:
        lost: Counter[str] = Counter()
        for part in self._quota.victims(sum(part.size for part in incoming), max_bytes):
            lost[part.table] += commit.evict(part, self._ledger.firings)
        why = "records of the table {} were removed to stay within [store] max_bytes"
        return [
            dropped_event(beside, t, n, f"the oldest {n} {why.format(t)}") for t, n in lost.items()
        ]

    def _files_of(self, part: Part) -> list[str]:
        """The files to delete for `part`. The order ensures that after an interruption no replaced
        file becomes visible again, and no row lacks its tensor."""
        directory, own = part.path.rpartition("/")[0], part.name
        covered = [
            path
            for path in self._quota.replaced
            if path.startswith(f"{directory}/")
            and (name := PartName.parse(path.rpartition("/")[2]))
            and name.writer == own.writer
            and own.first <= name.first <= own.last
        ]
        return [*covered, part.path, *part.tensors]

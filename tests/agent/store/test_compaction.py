"""Compaction and the quota, with the writer driven directly."""

import itertools
import os

import duckdb
import pyarrow as pa
import pytest

from debug_agent.agent import open_store
from debug_agent.agent.store import compaction, tensors
from debug_agent.agent.store.files import Files
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.agent.store.writer import Delivery, RunWriter, StoreWriter

ROOMY = 1 << 30


class Writing:
    def __init__(self, directory, max_bytes=ROOMY):
        self.directory, self.max_bytes = directory, max_bytes
        self._sequence = itertools.count(1)
        self.restart()
        self.reader = open_store(directory)

    def restart(self):
        self.store = StoreWriter(str(self.directory), "node")
        self.writer = RunWriter(self.store, "r")

    def stats(self, *steps, size=0):
        rows = [{"run": "r", "step": step, "path": os.urandom(size).hex()} for step in steps]
        self.writer.store([self._delivery("stats", rows)], self.max_bytes)

    def dump(self, step, size=2, rule=None):
        staged = self.store.staging.new_path()
        staged.write_bytes(tensors.header("uint8", [size]) + bytes([step]) * size)
        row = {"run": "r", "step": step, "dtype": "uint8", "shape": [size], "rule": rule}
        return self._delivery("dumps", [row], staged)

    def dumps(self, *deliveries):
        self.writer.store(deliveries, self.max_bytes)

    def compact(self):
        self.writer.compact(self.max_bytes)

    def steps(self, table="stats", store=None):
        return (store or self.reader).query(f"SELECT step FROM {table} ORDER BY 1")[0].to_pylist()

    def files(self, table="stats"):
        return list(self.directory.glob(f"runs/*/{table}/*"))

    def dropped(self, table):
        return self.reader.query("SELECT sum(count) FROM events WHERE cause = ?", [table])[0][0]

    def _delivery(self, table, rows, tensor=None):
        arrow = pa.Table.from_pylist(rows, SCHEMAS[table])
        return Delivery("s", next(self._sequence), {table: arrow}, tensor)


@pytest.fixture(autouse=True)
def four_at_once(monkeypatch):
    monkeypatch.setattr(compaction, "FILES_AT_ONCE", 4)


def test_rows_are_read_once_before_and_after_the_small_files_go(tmp_path):
    writing = Writing(tmp_path)
    for step in range(21):
        writing.stats(step)
        writing.compact()
    assert not writing.writer.sweep(3600)
    assert len(writing.files()) == 21 + 5 + 1
    assert writing.steps() == list(range(21))
    writing.restart()
    assert writing.writer.sweep(0)
    assert len(writing.files()) == 3  # of 16, 4 and 1 commits
    assert writing.steps() == list(range(21))
    assert duckdb.sql(f"SELECT count(*) FROM '{tmp_path}/runs/*/stats/*.parquet'").fetchall() == [
        (21,)
    ]


@pytest.mark.parametrize("every", [1, 3, 7])
def test_following_repeats_and_misses_no_row(tmp_path, every):
    """Each view is read late, when the files that it was made of may be gone."""
    writing, seen, followed = Writing(tmp_path), set(), []
    view = writing.reader.newer_than(seen, "r")
    for commit in range(21):
        writing.stats(2 * commit, 2 * commit + 1)
        writing.compact()
        writing.writer.sweep(0)
        if (commit + 1) % every == 0:
            followed += writing.steps(store=view)
            view = writing.reader.newer_than(seen, "r")
    assert followed + writing.steps(store=view) == list(range(42))


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("landed", [False, True])
def test_a_compaction_cut_short(tmp_path, monkeypatch, landed, killed):
    writing, publish = Writing(tmp_path), Files.publish

    def unreliable(files, staged, path, **options):
        if ".to" in path:
            if landed:  # as when an object store's answer is lost
                publish(files, staged, path)
                staged.hardlink_to(files.full(path))
            raise OSError("cut short")
        publish(files, staged, path, **options)

    for step in range(4):
        writing.stats(step)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="cut short"):
        patch.setattr(Files, "publish", unreliable)
        writing.compact()
    assert writing.steps() == [0, 1, 2, 3]
    if killed:
        writing.restart()
    writing.stats(4)
    writing.writer.sweep(0)
    assert writing.steps() == [0, 1, 2, 3, 4]


def test_a_damaged_file_is_left_out_of_compaction(tmp_path):
    writing = Writing(tmp_path)
    for step in range(8):
        writing.stats(step)
        if step == 1:
            max(writing.files()).write_bytes(b"damaged")
        writing.compact()
    writing.writer.sweep(0)
    assert len(writing.files()) == 5
    assert writing.steps() == [0, *range(2, 8)]


def test_dumps_keep_their_tensors_through_compaction_and_a_restart(tmp_path):
    writing = Writing(tmp_path)
    for step in range(0, 10, 2):
        writing.dumps(writing.dump(step, rule="r" if step == 2 else None), writing.dump(step + 1))
        writing.compact()
    writing.writer.sweep(0)
    writing.restart()
    assert len(writing.files("dumps")) == 3
    rows = writing.reader.query("FROM dumps ORDER BY step").to_pylist()
    assert [writing.reader.load(row)[0] for row in rows] == list(range(10))


def test_what_the_quota_removes_does_not_come_back_from_replaced_files(tmp_path):
    writing = Writing(tmp_path, 16 * 40_000)
    for step in range(4):
        writing.stats(step)
    writing.compact()
    assert len(writing.files()) == 5
    for step in range(4, 8):
        writing.stats(step, size=170_000)
    gone = int(writing.dropped("stats").as_py())
    assert gone >= 4
    assert writing.steps() == list(range(gone, 8))


def test_a_share_is_kept_for_the_first_dumps_of_rules(tmp_path):
    writing = Writing(tmp_path, 1_100_000)
    for step in range(20):
        writing.dumps(writing.dump(step, 100_000, rule="r" if step < 4 else None))
    assert writing.steps("dumps")[:5] == [0, 1, 2, 3, 14]  # past the share, while there is room
    for step in range(12):
        writing.restart()
        writing.stats(step, size=100_000)
    assert writing.steps("dumps") == [0, 1]
    assert writing.dropped("dumps").as_py() == 18
    assert len(writing.files("tensors")) == 2


def test_the_statistics_of_a_firing_outlive_those_around_them(tmp_path):
    writing = Writing(tmp_path, 400_000)
    writing.stats(*range(5), size=2000)
    writing.writer.protect((3, 6))
    for first in range(5, 100, 5):
        writing.stats(*range(first, first + 5), size=2000)
        writing.restart()
    kept = writing.steps()
    assert kept[:4] == [3, 4, 5, 6]
    assert kept[4:] == list(range(kept[4], 100))
    assert kept[4] > 20
    assert writing.dropped("stats").as_py() == 100 - len(kept)

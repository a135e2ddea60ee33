"""A commit that fails, or is killed, at any of its steps loses nothing and repeats nothing."""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from debug_agent.agent import open_store
from debug_agent.agent.store import tensors
from debug_agent.agent.store.files import Files
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.agent.store.writer import Delivery, RunWriter, StoreWriter

ROOMY = 1 << 30


def rows(table, step, **more):
    return {table: pa.Table.from_pylist([{"run": "r", "step": step, **more}], SCHEMAS[table])}


def deliveries(store):
    (staged := store.staging.new_path()).write_bytes(tensors.header("uint8", [2]) + b"ab")
    return [
        Delivery("s", 1, rows("stats", 1) | rows("notes", 1)),
        Delivery("s", 2, rows("dumps", 2, id="d", dtype="uint8", shape=[2]), staged),
        Delivery("s", 3, rows("stats", 3)),
    ]


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("failing", range(5))
def test_a_commit_cut_short(tmp_path, monkeypatch, failing, killed):
    store, calls, publish = StoreWriter(str(tmp_path), "node"), itertools.count(), Files.publish

    def unreliable(*arguments, **options):
        if next(calls) == failing:
            raise OSError("cut short")
        publish(*arguments, **options)

    writer, waiting = RunWriter(store, "r"), deliveries(store)
    monkeypatch.setattr(Files, "publish", unreliable)
    with pytest.raises(OSError, match="cut short"):
        writer.store(waiting, ROOMY)
    if killed:
        store = StoreWriter(str(tmp_path), "node")
        writer, waiting = RunWriter(store, "r"), deliveries(store)
    writer.store(waiting, ROOMY)
    waiting[1].tensor.unlink()
    reader = open_store(tmp_path)
    steps = (
        "SELECT step FROM stats UNION ALL SELECT step FROM notes UNION ALL SELECT step FROM dumps"
    )
    assert sorted(reader.query(steps)["step"].to_pylist()) == [1, 1, 2, 3]
    np.testing.assert_array_equal(reader.load("d"), list(b"ab"))
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1
    assert not [path for path in Path(tmp_path, "incoming").rglob("*") if path.is_file()]


def test_the_quota_holds_across_restarts_and_counts_what_it_removes(tmp_path):
    for step in range(12):
        writer = RunWriter(StoreWriter(str(tmp_path), "node"), "r")
        writer.store([Delivery("s", step + 1, rows("stats", step))], 40_000)
    reader = open_store(tmp_path)
    kept = sorted(reader.query("SELECT step FROM stats")["step"].to_pylist())
    (dropped,) = reader.query("SELECT sum(count) AS n FROM events")["n"].to_pylist()
    assert 0 < dropped < 12
    assert kept == list(range(int(dropped), 12))

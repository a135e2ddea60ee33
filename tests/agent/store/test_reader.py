import shutil
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

from debug_agent.adapters.core.model.slots import Shard
from debug_agent.agent import open_store
from debug_agent.agent.errors import QueryError, StoreError
from tests.agent.client import Client, stats_row
from tests.harness import Agent
from tests.reference import assert_statistics

WHOLE = np.random.default_rng(0).normal(1e6, 1, (5, 4))
WHOLE[0, :2] = np.nan, 0


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Two commits of the run "plain", then an array in uneven shards, each on two ranks."""
    agent = Agent(tmp_path_factory.mktemp("written")).start()
    with Client(agent, "plain") as client:
        for step in (0, 1):
            client.batch([stats_row(step, WHOLE)])
            client.dump(step, WHOLE)
            client.commit()
    for rank, (first, last) in enumerate([(0, 3), (3, 5)] * 2):
        shard = Shard("cpu", (first, 0), WHOLE.shape, rank // 2)
        with Client(agent, "sharded", rank) as client:
            for site in ["x", "part"] if first else ["x"]:
                client.batch([stats_row(0, WHOLE[first:last], site, shard)])
                client.dump(0, WHOLE[first:last], site, shard)
            client.commit()
    agent.stop()
    agent.close()
    return agent.url


@pytest.fixture
def copy(written, tmp_path):
    return Path(shutil.copytree(written, tmp_path / "it's a [*] store?::a=b"))


def test_runs_and_parameters(copy):
    store = open_store(copy)
    assert (store.runs(), store.find_run()) == (["plain", "sharded"], "sharded")
    assert store.query("SELECT count(*) AS n FROM stats WHERE step = ?", [1]).to_pylist() == [
        {"n": 1}
    ]
    assert len(store.query("FROM stats", run="plain")) == 2
    assert len(store.query("FROM graphs")) == 0
    with pytest.raises(StoreError, match="has no run 'plian'; its latest: plain, sharded"):
        store.find_run("plian")
    with pytest.raises(QueryError, match="stats"):
        store.query("FROM stat")


def test_a_dump_loads_by_row_id_or_table(written):
    store = open_store(written)
    table = store.query("FROM dumps WHERE step = 1")
    for dump in (table, table.to_pylist()[0], table["id"][0], {"id": table["id"][0].as_py()}):
        assert store.load(dump).tobytes() == WHOLE.tobytes()
    with pytest.raises(StoreError, match="outside the store"):
        store.load(table.to_pylist()[0] | {"file": "../probes.toml"})


def test_shards_merge_with_replicas_counted_once(written):
    store = open_store(written)
    part, whole = store.query("FROM merged_stats ORDER BY site", run="sharded").to_pylist()
    assert_statistics(whole, WHOLE)
    assert (whole["shape"], whole["shards"], whole["complete"]) == ([5, 4], 2, True)
    assert not part["complete"]
    part, whole = store.query("FROM dumps WHERE rank = 3 ORDER BY site").to_pylist()
    assert store.load(whole).tobytes() == WHOLE.tobytes()
    assert store.load(part, whole=False).tobytes() == WHOLE[3:].tobytes()
    with pytest.raises(StoreError, match="hold 8 of its 20 values"):
        store.load(part)


def test_any_parquet_reader_can_use_it(written):
    files = sorted(Path(written).glob("runs/plain-*/stats/*.parquet"))
    assert [pq.read_table(file)["step"].to_pylist() for file in files] == [[0], [1]]
    assert duckdb.sql(f"SELECT count(*) FROM '{written}/runs/*/stats/*.parquet'").fetchall() == [
        (8,)
    ]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    "spoil", [lambda b: b[:100], lambda b: b"", lambda b: b[:4] + bytes(900) + b[904:]]
)
def test_a_damaged_file_is_named_and_skipped(copy, caplog, victim, spoil):
    path = sorted(copy.glob("runs/plain-*/stats/*.parquet"))[victim]
    path.write_bytes(spoil(path.read_bytes()))
    assert open_store(copy).query("FROM stats", run="plain")["step"].to_pylist() == [1 - victim]
    assert path.name in caplog.text


def test_what_is_no_store_of_this_format_is_refused(copy):
    with pytest.raises(StoreError, match="there is no store at"):
        open_store(copy / "runs")
    (copy / "debug-agent.json").write_text('{"format": 2}')
    with pytest.raises(StoreError, match=r"has store format 2.*upgrade"):
        open_store(copy)

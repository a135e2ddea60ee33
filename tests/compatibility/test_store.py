"""A store that any release has written gives the same answers, and can be written to."""

import math
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from debug_agent.agent import open_store
from debug_agent.agent.analysis.why import why
from tests.agent.client import Client, stats_row
from tests.compatibility import make_store

STORES = Path(__file__).with_name("stores")
RELEASES = ["0.1.0"]
"""The stores that make_store.py wrote. test_recorded_store.py reads those of real runs."""
VALUES = np.arange(6.0).reshape(2, 3)


@pytest.fixture(scope="module", params=[*RELEASES, "unreleased"])
def store(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    if request.param in RELEASES:
        shutil.copytree(STORES / request.param, directory, dirs_exist_ok=True)
    else:
        make_store.write(directory)
    return open_store(directory)


def values(store, sql):
    return [tuple(row.values()) for row in store.query(sql).to_pylist()]


def test_statistics_are_read_once_from_small_and_compacted_files(store):
    assert store.runs() == ["sample"]
    assert len(list(Path(store.url).glob("runs/*/stats/*.to*.parquet"))) == 1
    found = values(
        store, "SELECT step, max, mean, std, l2 FROM stats WHERE site = 'body' ORDER BY 1"
    )
    arrays = [VALUES * (step + 1) for step in range(18)]
    expected = [(n, a.max(), a.mean(), a.std(), np.linalg.norm(a)) for n, a in enumerate(arrays)]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_every_column_of_a_row(store):
    (row,) = store.query("FROM stats WHERE nan > 0").to_pylist()
    expected = {
        **{"run": "sample", "attempt": 0, "host": "host", "rank": 0, "step": 17, "seq": 38},
        **{"time": datetime.fromtimestamp(1_700_000_017, UTC), "config": "d554e5b26010"},
        **{"site": "head", "tensor": "output", "path": "", "phase": "forward", "call": 0},
        **{"shard": None, "dtype": "float32", "shape": [2, 3], "numel": 6},
        **{"nan": 1, "inf": 1, "zeros": 1, "min": 0, "max": 6, "mean": 3},
        **{"std": pytest.approx(math.sqrt(5)), "l2": pytest.approx(math.sqrt(56))},
    }
    assert {column: row[column] for column in expected} == expected


def test_checksums_can_be_compared_between_releases(store):
    sql = "SELECT checksum FROM stats ORDER BY seq"
    assert values(store, sql) == values(open_store(STORES / RELEASES[0]), sql)
    assert (None,) not in values(store, sql)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (
            "SELECT site, framework, type, source FROM sites ORDER BY site",
            [
                ("body", "torch", "Linear", "model.py:10"),
                ("head", "torch", "Softmax", "model.py:20"),
            ],
        ),
        (
            "SELECT key, number, text FROM notes ORDER BY key",
            [("loss", 0.25, None), ("stage", None, "warm-up")],
        ),
        (
            "SELECT site, phase, start_ns, duration_ns, thread FROM spans",
            [("body", "forward", 17 * 10**17, 1500, "MainThread")],
        ),
        (
            "SELECT kind, cause, message, site, frames, graph, count, duration_ns FROM events",
            [("rule", "nan", "head gave NaN", "head", None, None, None, None)],
        ),
        (
            "SELECT name, graph, framework, listing FROM graphs",
            [("forward", "abc123", "torch", "y = linear(x)")],
        ),
        (
            "SELECT shape, max, shards, complete FROM merged_stats WHERE site = 'split'",
            [([2, 3], 5, 2, True)],
        ),
    ],
    ids=["sites", "notes", "spans", "events", "graphs", "merged_stats"],
)
def test_the_other_tables(store, sql, expected):
    assert values(store, sql) == expected


def test_dumps_load(store):
    dumps = {site: store.load(key) for site, key in values(store, "SELECT site, id FROM dumps")}
    assert dumps["body"].dtype.name == "bfloat16"
    np.testing.assert_array_equal(dumps["body"].astype(float), VALUES)
    np.testing.assert_array_equal(dumps["split"], VALUES)
    np.testing.assert_array_equal(dumps["head"], [[0, np.nan, 2], [np.inf, 4, 6]])


def test_why_finds_the_fault(store):
    fault = why(store).fault
    assert (fault["site"], fault["step"], fault["source"]) == ("head", 17, "model.py:20")
    assert np.isnan(store.load(fault["dumps"][0])[0, 1])


@pytest.mark.parametrize("release", RELEASES)
def test_a_run_can_be_resumed_in_it(agent, release):
    shutil.copytree(STORES / release, agent.url)
    with Client(agent.start(), "sample") as client:
        client.batch([stats_row(18, VALUES, "body")])
        client.commit()
    sql = "SELECT attempt, count(*) FROM stats WHERE site = 'body' GROUP BY 1 ORDER BY 1"
    assert agent.values(sql) == [(0, 18), (1, 1)]

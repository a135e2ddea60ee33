"""A store of real runs under a release's default config opens whole, and means what it meant.

record_store.py made it. Beside the store is what that release itself read from it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from debug_agent.agent import open_store
from debug_agent.agent.analysis.why import why
from debug_agent.agent.store.verify import verify
from tests.agent.client import Client, stats_row

STORE = Path(__file__).with_name("stores") / "84d0635"
RECORDED = json.loads(STORE.with_suffix(".json").read_text())

FAULT_KEYS = {
    *("kind", "cause", "step", "rank", "attempt", "site", "phase", "op", "source", "user_source"),
    *("sure", "doubts", "replay", "check", "parameters", "note", "changes", "dumps"),
    *("exception", "signal", "inputs", "frames", "memory", "died_later"),
}
"""Those that the release's docs describe."""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return open_store(shutil.copytree(STORE, tmp_path_factory.mktemp("recorded") / "runs"))


def counts(store, where="true"):
    sql = "SELECT count(*) AS n FROM {} WHERE {}"
    return {t: store.query(sql.format(t, where))["n"][0].as_py() for t in RECORDED["rows"]}


def like(found, recorded):
    """`found` without the keys that have been added since."""
    if isinstance(found, dict) and isinstance(recorded, dict):
        return {key: like(found[key], recorded[key]) for key in recorded if key in found}
    if isinstance(found, list) and isinstance(recorded, list) and len(found) == len(recorded):
        return list(map(like, found, recorded))
    return found


def assert_the_same_verdict(store, run):
    expected = dict(RECORDED["why"][run])
    if fault := expected["fault"]:
        expected["fault"] = {key: fault[key] for key in FAULT_KEYS & fault.keys()}
    keys = ("kind", "cause", "user_source")
    expected["notices"] = [{key: notice[key] for key in keys} for notice in expected["notices"]]
    assert like(json.loads(json.dumps(why(store, run).as_json())), expected) == expected


def test_every_row_of_every_table_is_read(store):
    assert sorted(store.runs()) == sorted(RECORDED["why"])
    assert all(RECORDED["rows"].values())
    assert counts(store) == RECORDED["rows"]


def test_every_file_matches_its_checksum(store):
    found = verify(store, None, lambda _: None)
    assert found.sound == len([*STORE.rglob("*.parquet"), *STORE.rglob("*.safetensors")])


def test_a_dump_holds_the_values_that_its_statistics_describe(store):
    sql = "FROM {} WHERE site = 'body' AND tensor = 'output' AND step = 1"
    dump, stats = (store.query(sql.format(t), run="healthy") for t in ("dumps", "stats"))
    array = store.load(dump)
    assert array.shape == (16, 8)
    assert array.max() == stats["max"][0].as_py()


@pytest.mark.parametrize("run", RECORDED["why"])
def test_why_gives_the_releases_answer(store, run):
    assert_the_same_verdict(store, run)


def test_it_takes_a_new_run_and_a_new_attempt_of_an_old_one(agent):
    shutil.copytree(STORE, agent.url)
    agent.env["DEBUG_AGENT_NODE"] = "node"
    agent.start()
    for run in ("new", "healthy"):
        with Client(agent, run) as client:
            client.batch([stats_row(0, np.arange(3.0), "added")])
            client.commit()
    added = "SELECT run, attempt, max FROM stats WHERE site = 'added' ORDER BY run"
    assert agent.values(added) == [("healthy", 1, 2), ("new", 0, 2)]
    assert counts(agent.store(), "run != 'new' AND attempt = 0") == RECORDED["rows"]
    assert_the_same_verdict(agent.store(), "nan")

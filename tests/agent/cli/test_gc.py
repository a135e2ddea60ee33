import json
import os
from pathlib import Path

import numpy as np
import pytest

from debug_agent.agent.store import layout
from tests.agent.client import Client, Rank, stats_row
from tests.harness import wait_for

MEGABYTE = np.zeros(1 << 20, np.uint8)
DAY = 86400
ODD = "../a run's [*] name"


@pytest.fixture
def aged(agent):
    """Three runs of a megabyte each, 40, 20 and 0 days old; the agent is still running."""
    agent.start()
    for run, days in (("oldest", 40), (ODD, 20), ("newest", 0)):
        with Client(agent, run) as client:
            client.batch([stats_row(0, MEGABYTE)])
            client.dump(0, MEGABYTE)
            client.commit()
        (path,) = Path(agent.url, layout.run_directory(run), layout.NODES).iterdir()
        ledger = json.loads(path.read_text())
        path.write_text(json.dumps(ledger | {"updated": ledger["updated"] - days * DAY}))
    return agent


def removed(agent, *options):
    return [run["run"] for run in agent.json("gc", *options)["runs"]]


def test_by_age_and_by_size_with_a_dry_run(aged):
    assert removed(aged, "--older-than", "10d", "--dry-run") == ["oldest", ODD]
    assert "would remove 1 of 3 runs" in aged.cli("gc", "--max-bytes", "2.5MiB", "-n").stdout
    assert aged.store().runs() == ["oldest", ODD, "newest"]
    assert removed(aged, "--older-than", "30d") == ["oldest"]
    assert removed(aged, "--max-bytes", "1.5MiB", "--store", aged.url) == [ODD]
    assert os.listdir(Path(aged.url, "runs")) == [layout.slug("newest")]  # noqa: PTH208
    store = aged.store()
    assert store.load(store.query("FROM dumps")).size == MEGABYTE.size


def test_a_run_that_is_attached_stays(aged):
    with Rank(aged, 0, 1, "oldest"):
        (beat,) = Path(aged.url, layout.AGENTS).iterdir()
        wait_for(lambda: "oldest" in beat.read_text(), "a heartbeat")
        result = aged.cli("gc", "--max-bytes", "1")
    assert "still attached" in result.stderr
    assert aged.store().runs() == ["oldest"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "say what to remove"),
        (["--older-than", "30"], "bad --older-than"),
        (["--max-bytes", "1GB", "--store", "."], "there is no store at"),
    ],
)
def test_bad_input(agent, options, message):
    assert message in agent.cli("gc", *options, code=2).stderr

import sys
from pathlib import Path

import numpy as np
import torch
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from debug_agent import adapters
from tests.agent.client import Client, stats_row
from tests.harness import PATIENCE


def scalars(reader):
    """As TensorBoard reads them: for each of its runs and tags, the steps with their values."""
    reader.Reload()
    return {
        run: {tag: [(e.step, e.value) for e in reader.Scalars(run, tag)] for tag in tags["scalars"]}
        for run, tags in reader.Runs().items()
    }


def reader(directory="board"):
    return EventMultiplexer().AddRunsFromDirectory(directory)


def send(agent, run, rank, arrays, first=0):
    with Client(agent, run, rank) as client:
        client.batch([stats_row(step, array) for step, array in enumerate(arrays, first)])
        client.commit()


def test_tensorboard_reads_what_numpy_computes(cli, agent):
    agent.start()
    arrays = np.random.default_rng(0).normal(size=(2, 3, 50))
    for rank in range(2):
        send(agent, "exp", rank, arrays[rank])
    assert [one["scalars"] for one in cli.json("tensorboard", "-o", "board")] == [21, 21]
    read = scalars(reader())
    assert sorted(read) == ["exp/rank-0", "exp/rank-1"]
    references = {
        "min": np.min,
        "max": np.max,
        "mean": np.mean,
        "std": np.std,
        "l2": np.linalg.norm,
    }
    for rank in range(2):
        for stat, function in references.items():
            wanted = list(enumerate(function(arrays[rank], axis=1)))
            np.testing.assert_allclose(read[f"exp/rank-{rank}"][f"x/output/{stat}"], wanted, 1e-6)

    cli("tensorboard", "x", "-o", "some", "--stats", "nan", "--steps", "1-", "--ranks", "1")
    assert scalars(reader("some")) == {"exp/rank-1": {"x/output/nan": [(1, 0), (2, 0)]}}


def test_a_second_export_replaces_the_first_and_a_restart_its_steps(cli, agent):
    agent.start()
    send(agent, "../a run", 0, np.ones((3, 1)))
    cli("tensorboard", "-o", "board", "--stats", "max")
    running = reader()
    assert list(scalars(running).values()) == [{"x/output/max": [(0, 1), (1, 1), (2, 1)]}]
    send(agent, "../a run", 0, np.full((2, 1), -2.0), first=2)
    cli("tensorboard", "-o", "board", "--stats", "max")
    for one in (running, reader()):
        assert list(scalars(one).values()) == [{"x/output/max": [(0, 1), (1, 1), (2, -2), (3, -2)]}]
    assert len([p for p in Path("board").rglob("*") if p.is_file() and p.stat().st_size]) == 1


def test_notes_calls_and_values_that_are_not_finite(watch, cli):
    watch('[probe.all]\nmatch = "**"')
    for step, values in enumerate([(1, 3), (np.nan, np.nan), (1e300, 0)]):
        for value in values:
            adapters.inspect({"logits": torch.tensor(value, dtype=torch.float64)}, "head")
        adapters.note(loss=step / 2, text="left out")
        adapters.step()
    assert adapters.flush(PATIENCE)
    cli("tensorboard", "-o", "board", "--stats", "max,nan")
    wanted = {
        "head/output.logits/max": [(0, 3), (1, np.nan), (2, np.inf)],
        "head/output.logits/nan": [(0, 0), (1, 2), (2, 0)],
        "notes/loss": [(0, 0), (1, 0.5), (2, 1)],
    }
    np.testing.assert_equal(scalars(reader()), {f"{watch.run}/rank-0": wanted})


def test_bad_input(cli, agent):
    agent.start()
    send(agent, "exp", 0, np.ones((1, 1)))
    assert "cannot write in" in cli("tensorboard", "-o", "probes.toml", code=2).stderr
    assert "not a statistic" in cli("tensorboard", "-o", "b", "--stats", "sum", code=2).stderr
    assert "matched nothing" in cli("tensorboard", "y", "-o", "b", code=2).stderr
    assert "those steps" in cli("tensorboard", "-o", "b", "--steps", "5").stderr
    assert not Path("b").exists()


def test_without_tensorboard_it_names_the_extra(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "debug_agent.agent.analysis.tensorboard", raising=False)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    assert "ml-debug-agent[tensorboard]" in cli("tensorboard", "-o", "b", code=2).stderr

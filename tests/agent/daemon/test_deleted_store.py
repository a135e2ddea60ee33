"""Somebody deletes the store, or a run in it, while the agent writes there."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from debug_agent.adapters.core.transport.rows import encode_subject
from debug_agent.agent import open_store
from debug_agent.agent.store import layout
from debug_agent.agent.store.files import Files
from debug_agent.agent.store.writer import Delivery, RunWriter, StoreWriter
from debug_agent.protos import wire_pb2 as wire
from tests.agent.client import Client, stats_row, subject_of
from tests.agent.store.test_writer import ROOMY, rows
from tests.harness import wait_for

ONES = np.ones(3, np.float32)
DROPPED = "SELECT cause, count FROM events WHERE kind = 'dropped'"


def delete(agent, path=""):
    """In one step, since the agent writes its status all the time."""
    Path(agent.url, path).rename(agent.directory / "deleted")


@pytest.mark.parametrize("path", ["", layout.run_directory("run")], ids=["store", "run"])
def test_it_is_made_again_and_the_loss_is_counted(agent, path):
    with Client(agent.start()) as client:
        client.batch([stats_row(0, ONES), stats_row(1, ONES)])
        client.commit()
        delete(agent, path)
        client.batch([stats_row(2, ONES)])
        client.dump(2, ONES)
        client.commit()
    assert agent.values("SELECT attempt, step FROM stats") == [(0, 2)]
    assert agent.store().load(agent.rows("FROM dumps")[0]).tolist() == [1, 1, 1]
    assert agent.values(DROPPED) == [("stats", 2)]
    assert Path(agent.url, layout.config_file(agent.status()["config_hash"])).exists()
    assert "was deleted" in agent.log()


def test_a_dump_that_is_deleted_on_its_way_in_holds_up_nothing(agent):
    subject = subject_of(ONES)
    with Client(agent.start()) as client:
        client.send(chunk=wire.Chunk(data=ONES.tobytes(), subject=encode_subject(subject)))

        def staged():
            for path in Path(agent.url).glob("incoming/*/*"):
                with suppress(FileNotFoundError):
                    if path.read_bytes().endswith(ONES.tobytes()):
                        return True
            return False

        wait_for(staged, "the dump to be staged")
        delete(agent)
        client.batch([("dumps", stats_row(0, ONES)[1], 0, 0, subject, 0, None)])
        client.batch([stats_row(1, ONES)])
        client.commit()
    assert agent.values("SELECT step FROM stats") == [1]
    assert agent.values(DROPPED) == [("dumps", 1)]


def test_a_commit_whose_files_are_deleted_is_written_anew(tmp_path, monkeypatch):
    store = StoreWriter(str(tmp_path / "runs"), "node")
    writer, waiting = RunWriter(store, "r"), [Delivery("s", 1, rows("stats", 1))]
    publish = Files.publish

    def deleted_meanwhile(*arguments, **options):
        monkeypatch.undo()
        (tmp_path / "runs").rename(tmp_path / "deleted")
        publish(*arguments, **options)

    monkeypatch.setattr(Files, "publish", deleted_meanwhile)
    with pytest.raises(FileNotFoundError):
        writer.store(waiting, ROOMY)
    store.restore()
    writer.store(waiting, ROOMY)
    assert open_store(tmp_path / "runs").query("SELECT step FROM stats")[0].to_pylist() == [1]

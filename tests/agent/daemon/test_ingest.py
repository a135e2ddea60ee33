import signal
from pathlib import Path

import grpc
import numpy as np
import pytest

from debug_agent.adapters.core.transport.rows import encode_subject
from debug_agent.protos import wire_pb2 as wire
from tests.agent.client import Client, stats_row, subject_of
from tests.harness import wait_for

ONES = np.ones(3, np.float32)


def test_batches_sent_again_after_a_crash_are_stored_once(agent):
    def send(client, steps):
        for step in range(steps):
            client.batch([stats_row(step, ONES)])
            client.dump(step, ONES * step)
        client.commit()

    with Client(agent.start()) as first:
        send(first, 2)
    agent.stop(signal.SIGKILL)
    with Client(agent.start(), stream=first.stream) as again:
        send(again, 3)
    for table in ("stats", "dumps"):
        assert agent.values(f"SELECT attempt, step FROM {table} ORDER BY 2") == [
            (0, 0),
            (0, 1),
            (0, 2),
        ]
    assert len(list(Path(agent.url).rglob("*.safetensors"))) == 3


def test_a_restarted_rank_is_a_new_attempt(shared_agent):
    for rank in (0, 1, 0):
        with Client(shared_agent, "restarts", rank) as client:
            client.batch([stats_row(0, ONES)])
            client.commit()
    found = shared_agent.values("SELECT rank, attempt FROM stats ORDER BY ALL", run="restarts")
    assert found == [(0, 0), (0, 1), (1, 0)]


def test_the_quota_removes_the_oldest_dumps_first_and_says_so(agent):
    megabyte = np.zeros(1 << 18, np.float32)
    with Client(agent.start('[store]\nmax_bytes = "3.5MiB"')) as client:
        for step in range(6):
            client.batch([stats_row(step, megabyte)])
            client.dump(step, megabyte)
        client.dump(6, np.zeros(15 << 16, np.float32))  # alone over the quota
        client.commit()
    assert agent.values("SELECT step FROM dumps ORDER BY 1") == [3, 4, 5]
    assert agent.values("SELECT count(*) FROM stats") == [6]
    assert agent.values("SELECT cause, sum(count) FROM events GROUP BY 1") == [("dumps", 4)]
    assert sum(f.stat().st_size for f in Path(agent.url).rglob("*") if f.is_file()) < 3.5 * 2**20


def test_a_store_that_cannot_be_written_shows_in_status_and_catches_up(agent):
    agent.start()
    (obstacle := Path(agent.url, "runs")).write_text("a file where a directory belongs")
    with Client(agent) as client:
        client.batch([stats_row(0, ONES)])
        assert "cannot write the store" in wait_for(lambda: agent.status()["store_error"])
        obstacle.unlink()
        client.commit()
    wait_for(lambda: agent.status()["store_error"] is None, "the spool to empty")
    assert agent.values("SELECT count(*) FROM stats") == [1]


def column(batch, name):
    return next(c for c in batch.tables[0].columns if c.name == name)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda batch: setattr(batch.tables[0], "rows", 2),
        lambda batch: setattr(batch.tables[0], "rows", 2**32 - 1),
        lambda batch: setattr(batch.tables[0], "name", "dumps"),
        lambda batch: setattr(batch.identity, "run", ""),
        lambda batch: setattr(column(batch, "subject"), "data", b"\xff" * 4),
        lambda batch: column(batch, "config").ClearField("texts"),
        lambda batch: column(batch, "step").nulls.append(9),
    ],
)
def test_a_malformed_batch_is_refused(shared_agent, spoil):
    with Client(shared_agent, "malformed") as client, pytest.raises(grpc.RpcError) as raised:
        client.batch([stats_row(0, ONES)], spoil)
        client.commit()
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert shared_agent.rows("SELECT * FROM stats", run="malformed") == []


@pytest.mark.parametrize("change", [{"dtype": "object"}, {"shape": (-3,)}, {"shape": (2,)}])
def test_a_dump_that_is_no_array_is_refused(shared_agent, change):
    subject = encode_subject(subject_of(ONES)._replace(**change))
    with Client(shared_agent) as client, pytest.raises(grpc.RpcError) as raised:
        client.send(chunk=wire.Chunk(data=ONES.tobytes(), subject=subject))
        client.sequence = 1
        client.commit()
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_tables_and_columns_of_a_later_version_are_ignored(shared_agent):
    def extend(batch):
        batch.tables[0].columns.add(name="future", data=b"?")
        batch.tables.add(name="../future", rows=1)

    with Client(shared_agent, "later") as client:
        client.batch([stats_row(0, ONES)], extend)
        client.commit()
    assert shared_agent.values("SELECT mean FROM stats", run="later") == [1]

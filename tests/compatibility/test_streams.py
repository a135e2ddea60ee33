"""A released adapter can talk to today's agent, and today's adapter to a released agent.

streams/VERSION.base64 holds, one to a line, the batches and chunks that the adapter of that release
sent for `train` below, under `CONFIG`.
"""

import base64
from pathlib import Path

import numpy as np
import pytest
import torch

from debug_agent import adapters
from debug_agent.adapters.core.transport.outbox import UnackedBatch
from debug_agent.protos import wire_pb2 as wire
from tests.agent.client import Client, Rank

CONFIG = '[probe.p]\nmatch = "x"\nactions = ["checksum", "dump"]'

each_stream = pytest.mark.parametrize(
    "stream", sorted(Path(__file__).with_name("streams").iterdir()), ids=lambda path: path.stem
)


def train():
    for step in range(2):
        adapters.inspect(torch.tensor([step, 2.0, torch.nan]), "x")
        adapters.note(loss=step + 0.5)
        adapters.step()


def messages_in(stream):
    return [wire.Up.FromString(base64.b64decode(line)) for line in stream.read_text().split()]


def content(messages):
    """Each column's bytes and names over all batches, without what differs from run to run."""
    found = {}
    for table in (table for message in messages for table in message.batch.tables):
        for column in table.columns:
            names, values = [*column.texts, *column.subjects], column.data
            if names:
                values = [names[index] for index in np.frombuffer(values, "<i4")]
            if column.name in ("time", "seq", "config", "message", "source"):
                values = [None] * len(values)
            found.setdefault((table.name, column.name), []).extend(values)
    return found


@each_stream
def test_a_released_adapters_stream_is_stored(agent, stream):
    with Client(agent.start(), run="released") as client:
        for message in messages_in(stream):
            client.send(**{(body := message.WhichOneof("body")): getattr(message, body)})
            client.sequence = max(client.sequence, message.batch.sequence)
        client.commit()
    rows = "SELECT step, site, mean, nan, length(checksum) FROM stats ORDER BY step"
    assert agent.values(rows) == [(0, "x", 1, 1, 8), (1, "x", 1.5, 1, 8)]
    assert agent.values("SELECT number FROM notes ORDER BY step") == [0.5, 1.5]
    dump = agent.store().load(agent.rows("FROM dumps WHERE step = 1")[0])
    np.testing.assert_array_equal(dump, [1, 2, np.nan])


def test_a_released_adapter_is_asked_for_statistics_in_place_of_a_histogram(agent):
    agent.start('[probe.p]\nmatch = "x"\nactions = ["stats", "histogram", "dump"]')
    with Rank(agent, 0, 2) as released, Rank(agent, 1, 2, makes_histograms=True) as todays:
        assert sorted(released.plans[0].probes[0].actions) == ["dump", "stats"]
        assert "histogram" in todays.plans[0].probes[0].actions
        (problem,) = agent._ask().problems
        assert "no histograms in run 'run' rank 0" in problem


@each_stream
def test_todays_adapter_sends_what_the_released_one_did(watch, stream, monkeypatch):
    sent, messages = {}, UnackedBatch.messages

    def noting(batch):
        sent[batch.sequence] = batch.message
        return messages(batch)

    monkeypatch.setattr(UnackedBatch, "messages", noting)
    watch(CONFIG)
    train()
    adapters.detach()
    assert content(sent.values()) == content(messages_in(stream))

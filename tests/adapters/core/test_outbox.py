"""The outbox on its own: every record is sent once, or counted."""

import random
from collections import Counter

import numpy as np
import pytest

from debug_agent.adapters.core.model.clock import StepRef
from debug_agent.adapters.core.model.identity import Identity
from debug_agent.adapters.core.model.plan import Probe
from debug_agent.adapters.core.model.probes import ProbeState
from debug_agent.adapters.core.model.requests import TensorRequest
from debug_agent.adapters.core.model.sites import Sites
from debug_agent.adapters.core.model.slots import Shard, TensorKey
from debug_agent.adapters.core.record.recorder import Recorder
from debug_agent.adapters.core.transport.rows import encode_tables
from debug_agent.adapters.native import summarize_array
from debug_agent.agent.daemon.decode import decode_batch
from debug_agent.agent.daemon.tabulate import tabulate
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.tables import MAX_MESSAGE_BYTES, ROW_BYTES


class Process:
    def __init__(self, rows):
        self.sites = Sites(pytest.fail, pytest.fail)
        self.recorder = Recorder(
            StepRef(0, "first"), lambda: Identity("run", 0), self.sites, pytest.fail
        )
        self.outbox = self.recorder.outbox
        self.outbox.room.limit = rows * ROW_BYTES
        self.probe = ProbeState(Probe.decode(wire.Probe(actions=["stats"])))
        self._gate = TensorRequest((self.probe,)).gate

    def measure(self, name, size=1, shard=None):
        """Adds a reading, and returns the same as a plain row."""
        slot = self.sites.declare(name, "", "", "").slots["output", "", "forward"]
        layout, summary = ("int64", (size,), shard), summarize_array(np.arange(size))
        readings, seq, time = stamp = self.recorder.stamp()
        readings.add(self._gate, slot, readings.layout_number(layout), size, seq, time, summary)
        key = TensorKey.of(self.sites.slots[slot], layout)
        return ("stats", *stamp.columns, key, size, summary)

    def send(self, **options):
        self.outbox.seal(**options)
        batches, sequence = [], 0
        while batch := self.outbox.after(sequence):
            batches.append(batch.message.batch)
            sequence = batch.sequence
        return batches


def rows_of(batches, table):
    found = [tables[table] for tables in map(decode_batch, batches) if table in tables]
    return tabulate(found, {}).to_pylist() if found else []


def test_readings_reach_the_agent_as_the_same_rows_did_one_by_one():
    process, chance, rows = Process(1000), random.Random(0), []
    for step in range(1, 6):
        for _ in range(20):
            shard = chance.choice([None, Shard("cpu:1", (step,), (9,), 0)])
            rows.append(process.measure(chance.choice("ab🔥"), chance.randrange(4), shard))
        process.recorder.follow(StepRef(step, f"plan {step // 2}"))
    expected = rows_of([wire.Batch(tables=encode_tables(rows))], "stats")
    assert len(expected) == 100
    assert rows_of(process.send(), "stats") == expected


@pytest.mark.parametrize("seed", range(5))
def test_each_record_is_stored_once_or_counted(seed):
    process, chance, made, acknowledged = Process(12), random.Random(seed), Counter(), []
    for turn in range(400):
        made[table := chance.choice(["stats", "notes"])] += 1
        process.measure("x") if table == "stats" else process.recorder.row("notes", "k", 1.0, None)
        assert process.outbox.room.used <= process.outbox.room.limit
        if chance.random() < 0.1 or turn == 399:
            waiting = process.send()
            for batch in waiting if turn == 399 else waiting[: chance.randrange(4)]:
                process.outbox.acknowledge(batch.sequence)
                acknowledged.append(batch)
    lost = Counter()
    for event in rows_of(acknowledged, "events"):
        lost[event["cause"]] += event["count"]
    stored = {table: {row["seq"] for row in rows_of(acknowledged, table)} for table in made}
    assert {table: len(stored[table]) + lost[table] for table in made} == made
    assert 0 < lost["stats"] == process.probe.dropped
    assert (process.outbox.records, process.outbox.dropped) == (400, lost.total())
    assert (process.outbox.unstored(), process.outbox.room.used) == (0, 0)


def test_a_batch_is_offered_again_until_it_is_acknowledged():
    process = Process(10)
    process.measure("x")
    (first,) = process.send()
    process.measure("y")
    again, second = process.send()
    assert (again, process.outbox.unstored()) == (first, 2)
    process.outbox.acknowledge(first.sequence)
    assert process.send() == [second]


def test_a_step_whose_number_may_change_waits_for_a_flush():
    process = Process(10)
    process.recorder.readings.ref.held_until = float("1e300")
    process.measure("x")
    process.recorder.row("notes", "k", 1.0, None)
    assert (process.send(), process.outbox.unstored()) == ([], 2)
    assert sum(table.rows for b in process.send(held_too=True) for table in b.tables) == 2


def test_thousands_of_long_names_still_fit_into_messages():
    process = Process(10_000)
    for number in range(5000):
        process.measure(f"{number}{'🔥' * 1000}")
    batches = process.send()
    assert max(batch.ByteSize() for batch in batches) < MAX_MESSAGE_BYTES
    assert len({row["site"] for row in rows_of(batches, "stats")}) == 5000


def test_shapes_that_change_make_no_table_grow():
    process = Process(0)
    for size in range(10_000):
        process.measure("x", size)
    assert len(process.sites.slots) == 1
    assert len(process.recorder.readings.layouts) <= 4096

"""Speaks the wire contract by hand, to say things that our own adapters never would."""

import queue
import uuid

import numpy as np

from debug_agent.adapters.core.clock import Moment
from debug_agent.adapters.core.rows import Subject, encode_subject, encode_tables
from debug_agent.adapters.native import summarize_array
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.address import Address
from debug_agent.protos.wire_pb2_grpc import AgentStub
from tests.harness import PATIENCE


def subject_of(array, site="x", shard=None):
    return Subject(site, "output", "", "forward", array.dtype.name, array.shape, shard)


def stats_row(step, array, site="x", shard=None):
    subject = subject_of(array, site, shard)
    return ("stats", Moment(step, "c"), step, 0, subject, 0, summarize_array(array))


class Client:
    def __init__(self, agent, run="run", rank=0, stream=None):
        self.stream = stream or uuid.uuid4().hex
        self.sequence = 0
        self._identity = wire.Identity(run=run, rank=rank)
        self._channel = Address.parse(agent.address).channel()
        self._outgoing = queue.SimpleQueue()
        self._call = AgentStub(self._channel).Attach(
            iter(self._outgoing.get, None), timeout=PATIENCE
        )
        self.send(hello=wire.Hello(stream=self.stream, host="host", pid=1))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._outgoing.put(None)
        self._channel.close()

    def send(self, **body):
        self._outgoing.put(wire.Up(**body))

    def batch(self, rows, change=lambda batch: None):
        self.sequence += 1
        batch = wire.Batch(
            sequence=self.sequence, identity=self._identity, tables=encode_tables(rows)
        )
        change(batch)
        self.send(batch=batch)

    def dump(self, step, array, site="x", shard=None):
        subject = subject_of(array, site, shard)
        data = np.ascontiguousarray(array).tobytes()
        self.send(chunk=wire.Chunk(data=data, subject=encode_subject(subject)))
        self.batch([("dumps", Moment(step, "c"), step, 0, subject, 0, None)])

    def commit(self):
        """Returns once everything is acknowledged."""
        self.send(commit=wire.Commit())
        next(message for message in self._call if message.acknowledged >= self.sequence)

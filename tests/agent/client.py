"""Speaks the wire contract by hand, to say things that our own adapters never would."""

import json
import queue
import threading
import time
import uuid
from contextlib import suppress

import grpc
import numpy as np

from debug_agent.adapters.core.model.clock import StepRef
from debug_agent.adapters.core.model.slots import TensorKey
from debug_agent.adapters.core.transport.rows import encode_subject, encode_tables
from debug_agent.adapters.native import summarize_array
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.address import Address
from debug_agent.protos.protocol import PROTOCOL
from debug_agent.protos.wire_pb2_grpc import AgentStub
from tests.harness import PATIENCE, wait_for


def subject_of(array, site="x", shard=None):
    return TensorKey(site, "output", "", "forward", array.dtype.name, array.shape, shard)


def stats_row(step, array, site="x", shard=None):
    subject = subject_of(array, site, shard)
    return ("stats", StepRef(step, "c"), step, 0, subject, 0, summarize_array(array))


def event_row(step, cause, kind="rule", site="x", message="it fired"):
    details = json.dumps({"when": "nonfinite", "kind": "nan"})
    own = (kind, cause, message, None, None, None, None, site, details)
    return ("events", StepRef(step, "c"), step, time.time_ns(), *own)


def fingerprint_row(step, array, site, rule="drift", shard=None):
    subject = TensorKey(site, "weight", "weight", "forward", array.dtype.name, array.shape, shard)
    summary = summarize_array(array, True)
    return ("fingerprints", StepRef(step, "c"), step, time.time_ns(), subject, rule, summary)


class Client:
    def __init__(self, agent, run="run", rank=0, stream=None, **hello):
        self.stream = stream or uuid.uuid4().hex
        self.sequence = 0
        self._identity = wire.Identity(run=run, rank=rank)
        self._channel = Address.parse(agent.address).channel()
        self._outgoing = queue.SimpleQueue()
        self._call = AgentStub(self._channel).Attach(
            iter(self._outgoing.get, None), timeout=PATIENCE
        )
        hello.setdefault("protocol", PROTOCOL)
        self.send(hello=wire.Hello(stream=self.stream, host="host", pid=1, **hello))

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

    def dump(self, step, array, site="x", shard=None, rule=None):
        subject = subject_of(array, site, shard)
        data = np.ascontiguousarray(array).tobytes()
        self.send(chunk=wire.Chunk(data=data, subject=encode_subject(subject)))
        self.batch([("dumps", StepRef(step, "c"), step, 0, subject, 0, rule)])

    def commit(self):
        """Returns once everything is acknowledged."""
        self.send(commit=wire.Commit())
        next(message for message in self._call if message.acknowledged >= self.sequence)


class Rank(Client):
    """One rank of a run, at whatever step it is told to be. It keeps the plans that it is sent."""

    def __init__(self, agent, rank, world_size, run="run", step=0, pace=0.0, **options):
        self.started = options.setdefault("started", time.time())
        super().__init__(agent, run, rank, **options)
        self.plans = []
        self.acknowledged = 0
        self._world_size = world_size
        threading.Thread(target=self._listen, daemon=True).start()
        self.reach(step, pace)

        def known():
            return any(r["rank"] == rank and r["connected"] for r in agent.status(run)["ranks"])

        wait_for(lambda: known() and (self.plans or options.get("plan")), "the rank to attach")

    def reach(self, step, pace=0.0):
        self.send(
            report=wire.Report(
                identity=self._identity,
                step=step,
                steps_per_second=pace,
                world_size=self._world_size,
            )
        )

    def plan(self, config_hash):
        """The first with this hash, once it has come."""
        return wait_for(lambda: [p for p in self.plans if p.hash == config_hash], "a plan")[0]

    def firings(self, count=1):
        wait_for(lambda: len(self.plans[-1].firings) >= count, "a firing")
        return list(self.plans[-1].firings)

    def commit(self):
        self.send(commit=wire.Commit())
        wait_for(lambda: self.acknowledged >= self.sequence, "an acknowledgement")

    def _listen(self):
        with suppress(grpc.RpcError):
            for message in self._call:
                if message.HasField("plan"):
                    self.plans.append(message.plan)
                self.acknowledged = max(self.acknowledged, message.acknowledged)

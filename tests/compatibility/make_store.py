"""Writes a small store, whose answers test_store.py knows, with the agent's own writer.

    python -m tests.compatibility.make_store tests/compatibility/stores/VERSION

Add a store whenever a release changes what is written. Never write an old one again.
"""

import json
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

from debug_agent.adapters.core.model.clock import StepRef
from debug_agent.adapters.core.model.slots import Shard, TensorKey
from debug_agent.adapters.core.transport.rows import encode_tables
from debug_agent.adapters.native import summarize_array
from debug_agent.agent.config.schema import Store
from debug_agent.agent.daemon.archive import Archive
from debug_agent.agent.daemon.decode import decode_batch
from debug_agent.agent.daemon.load import Arrival, Load
from debug_agent.agent.store import tensors
from debug_agent.agent.store.writer import StoreWriter
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.runs import digest

CONFIG = '[probe.all]\nmatch = "**"\n\n[rule.nan]\nwhen = "nonfinite"\nthen = ["dump"]\n'
STREAM = "0123456789abcdef" * 2
STEPS = 18
"""Enough commits for one compaction, and two after it."""
EPOCH_NS = 1_700_000_000 * 10**9


class Process:
    def __init__(self, url):
        self.writer = StoreWriter(url, "node")
        self.archive = Archive(self.writer)
        self.seq = self.sequence = 0

    def row(self, table, step, *own):
        self.seq += 1
        return table, StepRef(step, digest(CONFIG)), self.seq, EPOCH_NS + step * 10**9, *own

    def stats(self, step, site, array, shard=None):
        return self.row("stats", step, subject(site, array, shard), 0, summarize_array(array, True))

    def arrival(self, rows, tensor=None):
        self.sequence += 1
        tables = decode_batch(wire.Batch(tables=encode_tables(rows)))
        return Arrival("sample", 0, "host", STREAM, STREAM, self.sequence, tables, tensor, ())

    def dump(self, step, site, array, shard=None, rule=None):
        staged = self.writer.staging.new_path()
        staged.write_bytes(tensors.header(array.dtype.name, array.shape) + array.tobytes())
        return self.arrival([self.row("dumps", step, subject(site, array, shard), 0, rule)], staged)

    def commit(self, *arrivals, **settings):
        load = Load()
        load.configs[digest(CONFIG)] = CONFIG
        load.arrivals.extend(arrivals)
        self.archive.write(load, Store(**settings))


def subject(site, array, shard):
    return TensorKey(site, "output", "", "forward", array.dtype.name, array.shape, shard)


def output(step):
    return np.arange(6, dtype="float32").reshape(2, 3) * (step + 1)


def write(directory):
    process, last = Process(str(directory)), STEPS - 1
    row = process.row
    for step in range(last):
        rows = [process.stats(step, site, output(step)) for site in ("body", "head")]
        process.commit(process.arrival(rows))
        process.archive.tidy(Store(), {"sample"})
    broken = np.array([[0, np.nan, 2], [np.inf, 4, 6]], "float32")
    halves = [(output(0)[n : n + 1], Shard(f"cpu:{n}", (n, 0), (2, 3), 0)) for n in range(2)]
    details = json.dumps({"when": "nonfinite", "kind": "nan", "phase": "forward"})
    firing = "rule", "nan", "head gave NaN", None, None, None, None, "head", details
    rows = [
        *(process.stats(last, "split", *half) for half in halves),
        process.stats(last, "body", output(last)),
        process.stats(last, "head", broken),
        row("events", last, *firing),
        row("sites", 0, "body", "torch", "Linear", "model.py:10"),
        row("sites", 0, "head", "torch", "Softmax", "model.py:20"),
        row("spans", 1, "body", "forward", EPOCH_NS, 1500, "MainThread"),
        row("notes", 1, "loss", 0.25, None),
        row("notes", 1, "stage", None, "warm-up"),
        row("graphs", 0, "forward", "abc123", "torch", "y = linear(x)"),
    ]
    process.commit(
        process.arrival(rows),
        process.dump(last, "head", broken, rule="nan"),
        process.dump(0, "body", output(0).astype(ml_dtypes.bfloat16)),
        *(process.dump(last, "split", *half) for half in halves),
    )
    # All but one of the replaced files go, as if the agent had stopped while it removed them.
    (compacted,) = directory.glob("runs/*/stats/*.to*")
    for path in sorted(set(compacted.parent.iterdir()) - {compacted})[1:-2]:
        path.unlink()
    shutil.rmtree(directory / "incoming")


if __name__ == "__main__":
    (destination := Path(sys.argv[1]).absolute()).mkdir(parents=True)
    write(destination)

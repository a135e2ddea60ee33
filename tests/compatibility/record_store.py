"""Records a store of real runs, and what `why` says about each, for test_recorded_store.py.

    python -m tests.compatibility.record_store tests/compatibility/stores/COMMIT

Run it with the environment of a release. Never record an old store again.
"""

import json
import re
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import debug_agent.adapters
from debug_agent.agent import open_store, presets
from debug_agent.agent.analysis.why import why
from debug_agent.agent.store import parquet
from debug_agent.agent.store.schemas import SCHEMAS
from tests.harness import Agent

MORE_TABLES = """
[probe.detail]
match = "body"
actions = ["histogram", "trace", "dump", "checksum"]
runs = "healthy"
steps = "1"

[probe.typo]
match = "haed"
runs = "healthy"

[graph.forward]
"""
"""Added to the default config, so that every table gets rows."""

PROGRAM = """\
import sys

import torch
from torch import nn

from debug_agent import adapters


class Ratio(nn.Module):
    def forward(self, x, scale):
        return (x * scale) / scale


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.ratio, self.head = nn.Linear(4, 8), Ratio(), nn.Linear(8, 1)

    def forward(self, x, scale):
        return self.head(self.ratio(self.body(x).tanh(), scale))


def train(run):
    torch.manual_seed(0)
    model = Model()
    adapters.attach(model, run=run, required=True)
    trained = model.head if run == "frozen" else model
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.05)
    for step in range(30):
        x, scale = torch.randn(16, 4), torch.ones(8)
        target = x.sum(1, keepdim=True) + 100 * (run == "spike" and step == 25)
        if step == 7 and run in ("nan", "crash"):
            scale = torch.zeros(8) if run == "nan" else torch.ones(5)
        loss = (model(x, scale) - target).square().mean()
        if run != "uncleared":
            model.zero_grad()
        loss.backward()
        optimizer.step()
    if run == "healthy":
        torch.compile(lambda x: x.sin() + 1, backend="eager")(x)


train(sys.argv[1])
"""
RUNS = ("healthy", "nan", "spike", "uncleared", "frozen", "crash")


def record(scratch):
    agent = Agent(scratch)
    agent.env |= {"DEBUG_AGENT_NODE": "node", "OMP_NUM_THREADS": "1"}
    try:
        agent.start(presets.DEFAULT + MORE_TABLES)
        for run in RUNS:
            agent.python(PROGRAM, run, code=int(run == "crash"))
        agent.stop()
    finally:
        agent.close()
    return Path(agent.url)


def anonymize(store, scratch):
    """Replaces this machine's paths, and writes each table again with the release's own writer."""
    places = {
        sysconfig.get_path("purelib"): "/env/lib/python3.11/site-packages",
        sysconfig.get_path("stdlib"): "/usr/lib/python3.11",
        sys.prefix: "/env",
        debug_agent.adapters.__path__[0]: "/env/lib/python3.11/site-packages/debug_agent/adapters",
        scratch: "/project",
    }

    def plain(value):
        if not isinstance(value, str):
            return value
        return re.sub("|".join(map(re.escape, places)), lambda found: places[found[0]], value)

    for path in store.glob("runs/*/*/*.parquet"):
        table, metadata = path.parent.name, pq.read_metadata(path).metadata
        rows = [
            {column: plain(value) for column, value in row.items()} | {"host": "host"}
            for row in pq.read_table(path).to_pylist()
        ]
        commits = json.loads(metadata.get(b"debug_agent.commits", "[]"))
        parquet.write(path, table, [pa.Table.from_pylist(rows, SCHEMAS[table])], commits)
    for name in ("agents", "incoming"):  # the agent's own status, and its empty staging folder
        shutil.rmtree(store / name, ignore_errors=True)


def answers(store):
    counts = {
        table: store.query(f"SELECT count(*) AS n FROM {table}")["n"][0].as_py()
        for table in SCHEMAS
    }
    return {"rows": counts, "why": {run: why(store, run).as_json() for run in RUNS}}


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        anonymize(store := record(scratch), scratch)
        shutil.copytree(store, destination)
    text = json.dumps(answers(open_store(destination)), indent=1, default=str)
    destination.with_suffix(".json").write_text(text + "\n")

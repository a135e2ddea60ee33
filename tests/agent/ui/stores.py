"""Stores written row by row, for cases that a real run is slow or unable to give."""

import itertools
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from debug_agent.agent import open_store
from debug_agent.agent.store import layout, tensors
from debug_agent.agent.store.ledger import Ledger
from debug_agent.agent.store.schemas import SCHEMAS

SUBJECT = {"tensor": "output", "path": "", "phase": "forward", "call": 0}


class Made:
    def __init__(self, directory):
        self.directory = Path(directory).absolute()
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / layout.MARKER).write_bytes(layout.marker())
        self._numbers = itertools.count()

    def open(self):
        return open_store(self.directory)

    def add(self, table, rows, run="a"):
        stamp = {"run": run, "attempt": 0, "host": "node", "rank": 0, "step": 0, "config": "c"}
        stamped = [
            stamp | {"seq": seq, "time": 10**15 + seq} | row
            for row, seq in zip(rows, self._numbers, strict=False)
        ]
        data = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(stamped, SCHEMAS[table]), data)
        self.put(self.new_file(table, run), data.getvalue().to_pybytes())

    def put(self, path, data):
        """The file appears whole, since a page may be reading the store meanwhile."""
        (path := self.directory / path).parent.mkdir(parents=True, exist_ok=True)
        (draft := self.directory / "draft").write_bytes(data)
        draft.replace(path)

    def new_file(self, table, run="a"):
        ledger = Ledger(run=run, updated=time.time())
        self.put(self._place(run, layout.NODES, "node.json"), ledger.model_dump_json().encode())
        return self._place(run, table, f"node-{next(self._numbers):08}.parquet")

    def dump(self, array, run="a", **columns):
        """Returns its id."""
        name = f"dump-{next(self._numbers)}"
        path = self._place(run, layout.TENSORS, f"{name}.safetensors")
        path.write_bytes(tensors.header(array.dtype.name, array.shape) + array.tobytes())
        row = SUBJECT | {"id": name, "site": "x", "dtype": array.dtype.name, "shape": array.shape}
        self.add("dumps", [row | {"file": str(path.relative_to(self.directory))} | columns], run)
        return name

    def _place(self, run, folder, name):
        path = self.directory / layout.run_directory(run) / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def measured(site, step, values, **columns):
    """A row of `stats`."""
    values = np.asarray(values, float)
    finite = values[np.isfinite(values)]
    row = SUBJECT | {"site": site, "step": step, "dtype": "float32", "shape": values.shape}
    row |= {"numel": values.size, "zeros": int((values == 0).sum())}
    row |= {"nan": int(np.isnan(values).sum()), "inf": int(np.isinf(values).sum())}
    if finite.size:
        row |= {"min": finite.min(), "max": finite.max(), "mean": finite.mean()}
        row |= {"std": finite.std(), "l2": np.linalg.norm(finite)}
    return row | columns


def counted(site, step, values, **columns):
    """A row of `histograms`, for an array of finite values."""
    edges = values.astype(float)
    if values.dtype.kind == "f":
        edges = np.sign(edges) * 2 ** np.ceil(np.log2(np.abs(edges) + (edges == 0)))
    bins, counts = np.unique(edges, return_counts=True)
    own = {"dtype": values.dtype.name, "bins": bins, "counts": counts}
    return measured(site, step, values) | own | columns


def ramp(made, run="a", bend=lambda site, step: 1, steps=range(20)):
    rows = [measured(s, n, [0, (n + 1) * bend(s, n)]) for n in steps for s in ("up", "down")]
    made.add("stats", rows, run)


def event(kind, cause, message="", **columns):
    return {"kind": kind, "cause": cause, "message": message, "count": 1} | columns

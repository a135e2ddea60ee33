"""`why` on generated stores of 1,024 ranks, beside a bare DuckDB scan of the columns it needs."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from benchmarks.measure import QUICK, compare, judge, megabytes
from debug_agent.agent import open_store
from debug_agent.agent.analysis.why import why
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.agent.store.writer import Delivery, RunWriter, StoreWriter

RANKS, SITES, STEPS_IN_A_FILE = 1024, 98, 10
GUILTY_RANK, GUILTY_SITE = 777, 40

SCAN = """
    SELECT max(attempt), max(step), max(rank), max(site), max(tensor), max(path), max(phase),
        sum(nan), sum(inf) FROM read_parquet(?)
"""


def generate(directory: Path, steps: int) -> None:
    """One rank's NaN in the last step but one, which every rank has in the last."""
    writer, schema = RunWriter(StoreWriter(str(directory), "node"), "run"), SCHEMAS["stats"]
    names, chance = pa.array([f"layers.{n}" for n in range(SITES)]), np.random.default_rng(0)
    constants = {"run": "run", "attempt": 0, "tensor": "output", "path": "", "phase": "forward"}
    constants |= {"call": 0, "numel": 1000, "inf": 0, "zeros": 0, "config": "", "dtype": "float32"}
    for first in range(0, steps, STEPS_IN_A_FILE):
        step, rank, site = np.indices((STEPS_IN_A_FILE, RANKS, SITES)).reshape(3, -1)
        step += first
        began = (step == steps - 2) & (rank == GUILTY_RANK) & (site >= GUILTY_SITE)
        columns = {"step": step, "rank": rank, "seq": step * SITES + site, "site": names.take(site)}
        columns |= {"nan": (began | (step == steps - 1)) * 5, "max": chance.random(len(step))}
        arrays = [
            pa.array(columns[field.name], field.type)
            if field.name in columns
            else pa.repeat(pa.scalar(constants.get(field.name), field.type), len(step))
            for field in schema
        ]
        table = pa.Table.from_arrays(arrays, schema=schema)
        writer.store([Delivery("stream", first + 1, {"stats": table})], 1 << 40)


def ask(directory: Path) -> Callable[[], None]:
    def run() -> None:
        fault = why(open_store(directory)).fault
        assert (fault["rank"], fault["site"]) == (GUILTY_RANK, f"layers.{GUILTY_SITE}")

    return run


def main() -> None:
    steps = 100 if QUICK else 1000
    with tempfile.TemporaryDirectory() as temporary:
        large, small = Path(temporary, "large"), Path(temporary, "small")
        generate(large, steps), generate(small, steps // 10)
        files = [str(path) for path in large.glob("runs/*/stats/*.parquet")]
        variants = {
            "bare scan": lambda: nullcontext(
                lambda: duckdb.connect().execute(SCAN, [files]).fetchall()
            ),
            "why": lambda: nullcontext(ask(large)),
            "why, a tenth of the rows": lambda: nullcontext(ask(small)),
        }
        title = f"{steps * RANKS * SITES:,} rows of {RANKS} ranks"
        results = compare(title, variants, rounds=5, calls=1, warm_up=None, targets={"why": 2})
        growth = results["why"].ratio / results["why, a tenth of the rows"].ratio
        print(f"  ten times the rows take {growth:.1f}x; {judge(growth <= 12, 'at most 12x')}")
        peak = subprocess.check_output([sys.executable, "-m", "benchmarks.bench_why", large])
        print(f"  peak memory {int(peak)} MB; {judge(int(peak) < 2000, 'under 2 GB')}")


def peak_megabytes(directory: Path) -> int:
    ask(directory)()
    return int(megabytes(os.getpid(), "VmHWM"))


if __name__ == "__main__":
    print(peak_megabytes(Path(sys.argv[1]))) if sys.argv[1:] else main()

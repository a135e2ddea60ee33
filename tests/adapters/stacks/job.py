"""Starts a program on CPU ranks, and compares what it has stored with an unsharded run."""

import pickle
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from debug_agent.agent import presets
from debug_agent.agent.analysis.why import why
from tests.adapters.stacks.training import CLIP, STEPS

EVERYTHING = """
[probe.everything]
type = "Linear"
tensors = ["output", "grad", "weight", "weight_grad", "unclipped_grad", "update", "optimizer_state"]
actions = ["stats", "dump"]
steps = "0-2"

[probe.steps]
match = "**"
"""
OFFLINE = {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": 1}


class Job:
    def __init__(self, agent, program, config="", ranks=2):
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launch += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        agent.start(presets.DEFAULT + EVERYTHING + config)
        env = OFFLINE | {"TRITON_CACHE_DIR": agent.directory, "OMP_NUM_THREADS": 1}
        self.output = agent.execute([*launch, Path(__file__).with_name(program)], env=env).stdout
        agent.stop()
        self.store, self._directory = agent.store(), agent.directory

    def rows(self, run, sql):
        return self.store.query(sql, run=run).to_pylist()

    def why(self, run):
        return why(self.store, run)

    def check_healthy(self, run):
        verdict = self.why(run)
        assert (verdict.fault, verdict.notices) == (None, [])
        steps = self.rows(run, "SELECT DISTINCT step FROM stats ORDER BY step")
        assert [row["step"] for row in steps] == list(range(STEPS))

    def check_parameters(self, run, tolerance=1e-4):
        """Dumps load as the unsharded run's tensors, and merged statistics are theirs."""
        own = "tensor NOT IN ('output', 'grad', 'unit_peaks') AND path NOT LIKE '%.step'"
        expected = self._expected(run, lambda kind: kind not in ("output", "grad"))
        merged = self.rows(run, f"SELECT * FROM merged_stats WHERE {own}")
        assert set(map(_key, merged)) == set(expected)
        for row in merged:
            value = expected[_key(row)]
            assert (row["complete"], row["call"], tuple(row["shape"])) == (True, 0, value.shape), (
                row
            )
            np.testing.assert_allclose(
                row["l2"], np.linalg.norm(value), tolerance, err_msg=str(row)
            )
        dumps = {_key(row): row for row in self.rows(run, f"SELECT * FROM dumps WHERE {own}")}
        assert set(dumps) == set(expected)
        for key in (key for key in dumps if key[0] == 2):
            _check_close(self.store.load(dumps[key]), expected[key], tolerance, key)

    def check_unclipped(self, run, tolerance=1e-4):
        """In the first step of a run that clips, after which it parts from the unsharded one."""
        expected = self._expected(run, lambda kind: kind == "unclipped_grad")
        first = "step = 0 AND tensor = 'unclipped_grad'"
        rows = self.rows(run, f"SELECT * FROM dumps WHERE {first}")
        assert set(map(_key, rows)) == {key for key in expected if key[0] == 0}
        for row in rows:
            assert row["call"] == 0
            _check_close(self.store.load(row), expected[_key(row)], tolerance, _key(row))
        clipped = self.rows(run, "SELECT l2 FROM merged_stats WHERE tensor = 'weight_grad'")
        assert max(row["l2"] for row in clipped) < 2 * CLIP

    def check_activations(self, run, join):
        """`join(site, kind, arrays)` makes the whole of rows that do not say where they belong."""
        expected = self._expected(run, lambda kind: kind in ("output", "grad"))
        rows = defaultdict(list)
        sql = "SELECT * FROM dumps WHERE tensor IN ('output', 'grad') ORDER BY rank, call"
        for row in self.rows(run, sql):
            rows[_key(row)].append(row)
        assert set(rows) == set(expected)
        for key in (key for key in rows if key[0] in (0, 2)):
            whole = join(key[1], key[2], [self.store.load(row) for row in rows[key]])
            _check_close(whole, expected[key], 1e-4, key)

    def _expected(self, run, wanted):
        everything = pickle.loads((self._directory / f"{run}.0.pickle").read_bytes())
        return {key: value for key, value in everything.items() if wanted(key[2])}


def split_batch(_site, kind, arrays):
    """Each part's loss is the mean over that part, so its gradient is larger."""
    return np.concatenate(arrays) / (len(arrays) if kind == "grad" else 1)


def _key(row):
    return row["step"], row["site"], row["tensor"], row["path"]


def _check_close(found, value, tolerance, key):
    bound = tolerance * np.abs(value).max()
    np.testing.assert_allclose(found.astype(float), value, atol=bound, rtol=0, err_msg=str(key))

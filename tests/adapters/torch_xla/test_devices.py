"""Training over several CPU devices stores what plain PyTorch computes on one."""

import pickle

import numpy as np

from tests.harness import ROOT

CONFIG = """
    [probe.p]
    type = "Linear"
    tensors = [
        "output", "grad", "weight", "weight_grad", "unclipped_grad", "update", "optimizer_state"
    ]
"""

PROGRAM = """
    import pathlib, pickle, numpy as np, torch_xla
    from torch_xla import runtime
    from torch_xla.distributed import spmd
    from debug_agent import adapters
    from tests.adapters.stacks.training import Model, adam, batch, loss_of, unsharded

    runtime.use_spmd()
    adapters.attach(required=True)
    mesh = spmd.Mesh(np.arange(4), (2, 2), ("data", "tensor"))
    model = Model(8).to("xla")
    spmd.mark_sharding(model.up.weight, mesh, ("tensor", None))
    spmd.mark_sharding(model.down.weight, mesh, (None, "tensor"))
    optimizer = adam(model)
    for step in range(3):
        spmd.mark_sharding(x := batch(step).to("xla"), mesh, ("data", None))
        optimizer.zero_grad()
        loss_of(model(x)).backward()
        optimizer.step()
        torch_xla.sync()
    adapters.detach()
    pathlib.Path("expected").write_bytes(pickle.dumps(unsharded(Model(8))))
"""


def test_spmd_training_merges_to_the_unsharded_runs_statistics(agent):
    agent.start(CONFIG).python(PROGRAM, env={"CPU_NUM_DEVICES": 4, "PYTHONPATH": ROOT})
    expected = pickle.loads((agent.directory / "expected").read_bytes())
    rows = agent.rows("SELECT * FROM merged_stats WHERE path NOT LIKE '%.step'")
    found = {(row["step"], row["site"], row["tensor"], row["path"]): row for row in rows}
    assert (set(found), len(rows)) == (set(expected), len(expected))
    for key, value in expected.items():
        assert (found[key]["complete"], tuple(found[key]["shape"])) == (True, value.shape)
        np.testing.assert_allclose(found[key]["l2"], np.linalg.norm(value), 1e-4, err_msg=str(key))

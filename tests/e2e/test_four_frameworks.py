"""The same weights in PyTorch, torch_xla, JAX and TVM, compared by `debug-agent diff`."""

import sys
from pathlib import Path

import pytest

from tests.harness import XLA_PYTHON, Agent

PROGRAMS = Path(__file__).with_name("frameworks")
ALTERED = {"torch": "first.up", "xla": "second.down", "jax": "second.norm", "tvm": "first.down"}
BLOCK = (".norm", ".up", ".down", "")
SITES = [*(block + part for block in ("first", "second") for part in BLOCK), "head", "<root>"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    agent = Agent(tmp_path_factory.mktemp("frameworks"))
    try:
        agent.start('[probe.all]\nmatch = "**"\nactions = ["stats", "dump"]')
        for name, layer in ALTERED.items():
            python = XLA_PYTHON if name == "xla" else sys.executable
            program = PROGRAMS / f"run_{name}.py"
            agent.execute([python, program, name, layer], env={"PJRT_DEVICE": "CPU"})
        yield agent
    finally:
        agent.close()


# One test, so that the programs run once however the tests are spread over workers.
def test_diff_finds_no_difference_and_names_the_layer_altered_in_any(recorded):
    for name in ALTERED:
        for step in (0, 1):
            dumped = "SELECT site FROM dumps WHERE step = ? ORDER BY seq"
            assert sorted(recorded.values(dumped, step, run=name)) == sorted(SITES), name

    for name in ("xla", "jax", "tvm"):
        assert recorded.json("diff", "torch", name) == {"first": None}, name

    for name, layer in ALTERED.items():
        reference = "tvm" if name == "torch" else "torch"
        first = recorded.json("diff", reference, f"{name}-altered", code=1)["first"]
        assert (first["site"], first["step"]) == (layer, 0), name
        assert "torch_model.py:" in first["source"]

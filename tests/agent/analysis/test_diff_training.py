"""`diff` on training runs: how they were started, gradients, and many ranks against one."""

import sys

import pytest

from debug_agent.agent.analysis.diff import DiffFilter, Side, diff
from tests.harness import Agent

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
CONFIG = """
    [probe.all]
    match = "**"
    tensors = ["output", "grad", "weight", "weight_grad"]
    actions = ["stats"]
    [probe.values]
    match = "up"
    tensors = ["output", "grad", "weight", "weight_grad"]
    actions = ["dump"]
"""
PROGRAM = """
    import os, sys, torch
    from torch import distributed, nn
    from debug_agent import adapters

    class Net(nn.Module):
        def __init__(self, leak):
            super().__init__()
            self.up, self.act, self.down = nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)
            self.leak = leak

        def forward(self, x):
            hidden = self.act(self.up(x))
            if self.leak:  # the same values, and half the gradient
                hidden = hidden / 2 + hidden.detach() / 2
            return self.down(hidden).square().mean()

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        distributed.init_process_group("gloo")
    for run in sys.argv[2:]:
        torch.manual_seed(0)
        model = Net(leak="leak" in run)
        if ranks > 1:
            from torch.distributed.fsdp import fully_shard
            fully_shard(model, mesh=distributed.init_device_mesh("cpu", (ranks,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=float(sys.argv[1]))
        adapters.attach(model, run=run, required=True)
        adapters.note(data="v1", seed=len(run) if "reseeded" in run else 0)
        for step in range(2):
            x = torch.randn(4, 6)
            loss = model(x[rank::ranks] if "dealt" in run else x.chunk(ranks)[rank])
            adapters.note(accuracy=loss.item())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        adapters.detach()
    if ranks > 1:
        distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    agent = Agent(tmp_path_factory.mktemp("training"))
    try:
        script = agent.start(CONFIG).script(PROGRAM)
        alone = {"NCCL_DEBUG": None, "OMP_NUM_THREADS": 1}
        agent.execute([sys.executable, script, "0.1", "one", "leak", "reseeded"], env=alone)
        agent.execute([sys.executable, script, "0.2", "fast"], env=alone | {"NCCL_DEBUG": "WARN"})
        runs = ("blocks", "dealt", "two-leak")
        agent.execute([*TORCHRUN, "--nproc-per-node=2", script, "0.1", *runs], env=alone)
        yield agent
    finally:
        agent.close()


def compare(agent, a, b, *arguments):
    store = agent.store()
    return diff(Side(store, a), Side(store, b), *arguments)


def test_what_differs_in_the_start_comes_before_the_weight(recorded):
    assert recorded.cli("diff", "one", "fast", code=1).stdout.splitlines()[:6] == [
        "the runs were started differently:",
        f"  command: {sys.executable} {recorded.directory}/train.py 0.1 one leak reseeded "
        f"against {sys.executable} {recorded.directory}/train.py 0.2 fast",
        "  environment NCCL_DEBUG: (none) against WARN",
        "  note lr: 0.1 against 0.2",
        "",
        "first difference: up weight[weight], step 1, rank 0",
    ]
    lr = {"kind": "note", "name": "lr", "a": "0.1", "b": "0.2", "rank": None, "step": 0}
    assert lr in recorded.json("diff", "one", "fast", code=1)["started"]


def test_another_start_alone_is_no_finding(recorded):
    plain = recorded.cli("diff", "one", "reseeded", "--json")
    assert plain.stdout == '{"first": null}\n'
    assert "started differently: note seed: 0 against 8" in plain.stderr
    printed = recorded.json("diff", "one", "reseeded", "--all-keys")
    assert [(each["name"], each["b"]) for each in printed["started"]] == [("seed", "8")]


@pytest.mark.parametrize("run", ["leak", "two-leak"])
def test_a_fault_in_the_backward_pass_alone_is_found(recorded, run):
    first = compare(recorded, "one", run).first.a
    assert (first.site, first.tensor, first.step) == ("act", "grad", 0)
    first = compare(recorded, "one", run, DiffFilter(tensors=["weight_grad"])).first
    assert (first.a.site, first.verdict.basis) == ("up", "dumps")
    assert first.verdict.rel_error == pytest.approx(0.5)


@pytest.mark.parametrize("runs", [("one", "blocks"), ("dealt", "one")])
def test_a_sharded_run_equals_the_single_device(recorded, runs):
    result = compare(recorded, *runs)
    assert result.first is None
    # In each of two steps: outputs and gradients of three modules, and of four parameters.
    assert result.compared == {"dumps": 2 * 6, "statistics": 2 * 8}
    assert any("were joined from the parts on 2 ranks" in note for note in result.notes)
    assert any("left out" in note and "<root>" in note for note in result.notes)
    assert {result.started[0].a, result.started[0].b} == {"1", "2"}

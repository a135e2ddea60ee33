"""`debug-agent diff` on runs that real models have recorded."""

import inspect

import pytest
import torch
from torch import nn

from debug_agent import adapters


class Block(nn.Module):
    def __init__(self, approximate):
        super().__init__()
        self.up = nn.Linear(32, 64)
        self.act = nn.GELU(approximate)
        self.down = nn.Linear(64, 32)

    def forward(self, x):
        hidden = self.up(x)
        hidden = self.act(hidden)
        return x + self.down(hidden)


def record(watch, actions, forms, tensors='["output", "grad", "weight"]'):
    torch.manual_seed(0)
    model = nn.Sequential(*map(Block, forms))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    watch(f'[probe.all]\nmatch = "**"\nactions = {actions}\ntensors = {tensors}', model)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(8, 32)).square().mean().backward()
        optimizer.step()
    adapters.detach()
    return watch.run


@pytest.mark.parametrize("action", ["dump", "stats", "checksum"])
def test_a10_the_tanh_form_of_gelu_is_named(watch, action):
    exact, again, tanh = (
        record(watch, [action], ["none", form, "none"]) for form in ("none", "none", "tanh")
    )
    assert watch.agent.json("diff", exact, again) == {"first": None}

    first = watch.agent.json("diff", exact, tanh, code=1)["first"]
    assert (first["site"], first["step"], first["tensor"]) == ("1.act", 0, "output")
    assert first["basis"] == ("dumps" if action == "dump" else "statistics")
    assert 1e-5 < first["abs_error"] < 5e-4
    lines, start = inspect.getsourcelines(Block.forward)
    assert "self.act" in lines[2]
    assert first["source"] == first["b"]["source"] == f"{__file__}:{start + 2}"


def test_the_report_for_people(watch):
    exact, tanh = (record(watch, ["dump"], [form], ["output"]) for form in ("none", "tanh"))
    lines = watch.agent.cli("diff", exact, tanh, code=1).stdout.splitlines()
    assert lines[0] == "first difference: 0.act output, step 0, rank 0"
    assert "(GELU), float32[8, 64]" in lines[1]
    table = [line for line in lines if " dumps  " in line]
    assert [line[1:].split()[0] for line in table] == ["0.up", "0.act", "0.down", "0", "<root>"]
    assert [line[0] for line in table] == list(" >   ")
    assert "tensors compared up to there: 2 by dumps" in lines

    loose = watch.agent.cli("diff", exact, tanh, "--rtol", "1e-2").stdout
    assert "no difference" in loose
    assert "the bits first differ, within tolerance, at 0.act output, step 0" in loose

    steps = watch.agent.json("diff", exact, "--step-a", "0", "--step-b", "1", code=1)["first"]
    assert (steps["site"], steps["step"], steps["b"]["step"]) == ("0.up", 0, 1)
    assert "has no run 'absent'" in watch.agent.cli("diff", exact, "absent", code=2).stderr

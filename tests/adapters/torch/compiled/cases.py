"""Small models, and the comparison of a compiled run with an eager one."""

import numpy as np
import torch
from torch import nn
from torch._dynamo.utils import counters

from debug_agent import adapters
from tests.reference import assert_statistics

KEY = ("step", "site", "tensor", "path", "phase", "call")


def probe(match="**", tensors=("input", "output", "grad"), actions=("stats", "dump")):
    return f'[probe.p]\nmatch = "{match}"\ntensors = {list(tensors)}\nactions = {list(actions)}\n'


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 4)
        self.act = nn.Tanh()

    def forward(self, x):
        return x + adapters.inspect(self.act(self.up(x)) * 2, "gate")


class Net(nn.Module):
    def __init__(self, depth=2, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def batch(step=0, device="cpu"):
    return (torch.arange(12.0).reshape(3, 4).sin() + step).to(device)


def callee(model, call):
    return model if call is None else call


def train(model, steps=2, call=None):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(steps):
        losses.append(callee(model, call)(batch(step)).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


class Compiles:
    """Dynamo's own counts, from now on."""

    def __init__(self):
        counters.clear()

    @property
    def graphs(self):
        return counters["stats"]["unique_graphs"]

    @property
    def breaks(self):
        return sum(counters["graph_break"].values())


def recorded(watch):
    """Each dumped tensor by its key, once its statistics have been checked against NumPy."""
    dumps, stats = watch.dumps(), watch.stats()
    values = {tuple(row[key] for key in KEY): row["value"] for row in dumps}
    assert len(values) == len(dumps) == len(stats)
    for row in stats:
        assert_statistics(row, values[tuple(row[key] for key in KEY)])
    return values


def assert_same(found, expected):
    assert expected
    assert set(found) == set(expected)
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=1e-4, atol=1e-5, err_msg=str(key))


def assert_as_eager(watch, make, prepare, config=None, run=train, given=True):
    """`prepare(model)` compiles, and returns what to call."""
    watch(config or probe(), model := make())
    expected_result, expected = run(model), recorded(watch)
    model = make()
    watch(config or probe(), model if given else None)
    compiles = Compiles()
    result = run(model, call=prepare(model))
    np.testing.assert_allclose(result, expected_result, rtol=1e-4)
    assert_same(recorded(watch), expected)
    assert watch.status()["problems"] == []
    return compiles

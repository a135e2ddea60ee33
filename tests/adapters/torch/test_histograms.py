"""The action `histogram` in eager PyTorch, from the tensor to the store, a rule and `show`."""

import numpy as np
import pytest
import torch
from torch import nn

from debug_agent import adapters
from debug_agent.adapters.torch.measure.device import DeviceQueue
from debug_agent.adapters.torch.measure.tensors import KERNEL_CODES, as_array
from debug_agent.diagnosis.kinds import KINDS
from tests.reference import assert_histogram, assert_statistics

X = '[probe.p]\nmatch = "x"\nactions = ["histogram"]\n'


@pytest.fixture(params=["kernel", "array operations"])
def path(request, monkeypatch):
    if request.param != "kernel":
        monkeypatch.setenv("DEBUG_AGENT_PORTABLE", "1")
        monkeypatch.setattr(DeviceQueue, "part_size", 300)


def histograms(watch):
    return watch.rows("FROM histograms ORDER BY seq")


def test_every_dtype_with_any_bits_and_with_none(watch, path):
    watch(X)
    chance, tensors = torch.Generator().manual_seed(0), [torch.zeros(0, 3), torch.arange(-2, 515)]
    for dtype in KERNEL_CODES:
        bits = torch.randint(256, [700 * dtype.itemsize], generator=chance, dtype=torch.uint8)
        tensors.append((bits % 2 if dtype is torch.bool else bits).view(dtype)[::2])
    for tensor in tensors:
        adapters.inspect(tensor, "x")
    for row, tensor in zip(histograms(watch), tensors, strict=True):
        with np.errstate(all="ignore"):
            assert_histogram(row, as_array(tensor.contiguous()))
        assert row["numel"] == tensor.numel()


def test_an_edit_switches_histograms_on_beside_the_statistics(watch, path):
    probe = '[probe.p]\nmatch = "0"\ntensors = ["output", "grad", "weight"]\n'
    watch(probe, model := nn.Sequential(nn.Linear(20, 30, bias=False), nn.ReLU()))
    for step in range(2):
        output = model[0].forward(x := torch.randn(16, 20)).detach()
        model(x).square().sum().backward()
        if not step:
            watch.edit(probe + 'actions = ["histogram"]')
        adapters.step()
    expected = {"output": output, "grad": 2 * output.relu(), "weight": model[0].weight.detach()}
    rows, statistics = histograms(watch), watch.stats("step = 1")
    assert sorted(row["tensor"] for row in rows) == sorted(expected)
    for row, figures in zip(rows, statistics, strict=True):
        assert_histogram(row, expected[row["tensor"]].numpy())
        assert_statistics(figures, expected[row["tensor"]].numpy())
        assert figures | row == row | figures  # the columns that both have are equal


def test_status_says_why_a_tensor_has_none(watch):
    watch(X)
    adapters.inspect(torch.ones(2, dtype=torch.complex64), "x")
    assert not histograms(watch)
    assert "could not be read" in watch.probe("p")["note"]
    assert watch.values("SELECT cause FROM events WHERE kind = 'dropped'") == ["histograms"]


def test_a_rule_can_read_histograms_that_are_not_stored(watch, path, monkeypatch):
    kind, seen = KINDS["threshold"], []
    monkeypatch.setattr(kind, "reads_histograms", classmethod(lambda *_: True))
    monkeypatch.setattr(kind, "reads_healthy_steps", True)
    monkeypatch.setattr(kind, "after_step", lambda _, columns: seen.append(columns.histogram(0)))
    watch('[rule.r]\nwhen = "threshold"\nmatch = "x"\nstat = "max"\nabove = 9')
    adapters.inspect(choices := torch.tensor([0, 0, 0, 2]), "x")
    adapters.step()
    assert not histograms(watch)
    assert_histogram(vars(seen[0]), choices.numpy())


def test_show_merges_the_chosen_steps(watch):
    watch(X.replace('"x"', '["x", "router"]'))
    for step in range(3):
        adapters.inspect(torch.tensor([3.0, -(2.0**-12), 0, 500.0 * step, torch.nan]), "x")
        adapters.inspect(torch.tensor([0, 0, 0, 2, -1]), "router")
        adapters.step()
    assert adapters.flush()
    command = "show", "--histogram", "--run", watch.run, "--steps", "1-2"
    floats, router = watch.agent.json(*command)
    assert_histogram(floats, np.float32([3, -(2.0**-12), 0, np.nan] * 2 + [500, 1000]))
    assert floats["underflow"]["e4m3"]["low"] == 2 / 6
    assert router["imbalance"] == 6 / (8 / 3)
    lines = [line.split()[:5] for line in watch.agent.cli(*command).stdout.splitlines()]
    assert ["e4m3", "33.3%", "33.3%", "16.7%", "to"] in lines
    assert ["1", "0"] in lines  # the idle expert

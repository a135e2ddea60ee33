"""Probes on lazy tensors, with PJRT_DEVICE=CPU."""

import copy

import numpy as np
import pytest
import torch
import torch_xla
from torch import nn
from torch_xla.debug import metrics

from debug_agent import adapters
from tests.reference import assert_statistics

PROBE = '[probe.p]\nmatch = "**"\nactions = ["stats", "dump"]\ntensors = ["output", "grad"]'


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))


def train(model, steps):
    """The number of graphs that each step executed, and compiled."""
    optimizer, counts = torch.optim.SGD(model.parameters(), lr=0.1), []
    torch_xla.sync(wait=True)
    for _ in range(steps):
        metrics.clear_all()
        loss = model(torch.ones(3, 4).to("xla")).square().mean()
        loss.backward()
        adapters.note(loss=loss)
        optimizer.step()
        optimizer.zero_grad()
        del loss
        torch_xla.sync(wait=True)
        assert adapters.flush()
        counts.append(
            (metrics.metric_data("ExecuteTime")[0], metrics.counter_value("UncachedCompile") or 0)
        )
    return counts


def test_probes_add_no_execution_and_an_edit_costs_one_compile(watch):
    watch("", model := mlp().to("xla"))
    before = train(model, 3)
    watch.edit(PROBE)
    after = train(model, 4)
    assert {executions for executions, _ in before + after} == {1}
    assert [compiles for _, compiles in after] == [1, 0, 0, 0]
    assert watch.values("SELECT DISTINCT step FROM stats ORDER BY 1") == [3, 4, 5, 6]
    assert watch.values("SELECT count(*) FROM notes WHERE key = 'loss'") == [7]


def test_results_match_eager_pytorch(watch):
    eager, x = mlp(), torch.randn(3, 4)
    model = copy.deepcopy(eager).to("xla")
    hidden = eager[0](x)
    hidden.retain_grad()
    eager[2](hidden.relu()).sum().backward()
    watch(PROBE, model)
    model(x.to("xla")).sum().backward()
    torch_xla.sync()
    rows, dumps = watch.stats("site = '0'"), watch.dumps("site = '0'")
    for row, dump, expected in zip(rows, dumps, [hidden, hidden.grad], strict=True):
        np.testing.assert_allclose(dump["value"], expected.detach(), atol=1e-6)
        assert_statistics(row, dump["value"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32", "int64", "bool"])
def test_dtypes(watch, dtype):
    x = torch.tensor([[0.0, 1e3, -7.5], [torch.nan, torch.inf, 2]])
    x = (x if "float" in dtype else x.nan_to_num(0, 0)).to(getattr(torch, dtype))
    watch(PROBE)
    adapters.inspect(x.to("xla"), "x")
    torch_xla.sync()
    ((row,), (dump,)) = watch.stats(), watch.dumps()
    assert_statistics(row, x.double().numpy())
    assert dump["value"].tobytes() == x.view(torch.uint8).numpy().tobytes()


def test_syncs_count_steps_where_there_is_no_optimizer(watch):
    watch(PROBE, model := mlp().to("xla"))
    for _ in range(3):
        with torch.no_grad():
            model(torch.ones(4).to("xla")), model(torch.ones(4).to("xla"))
        torch_xla.sync()
    assert [(r["step"], r["call"]) for r in watch.stats("site = '2'")] == [
        (step, call) for step in range(3) for call in range(2)
    ]
    assert watch.status()["step_source"] == "sync"


def test_tensors_that_are_never_synced_are_counted_as_dropped(watch):
    watch(PROBE)
    adapters.inspect(torch.ones(2).to("xla") * 2, "x")
    metrics.clear_all()
    adapters.detach()
    assert metrics.metric_data("ExecuteTime") is None
    dropped = watch.values("SELECT cause, count FROM events WHERE kind = 'dropped' ORDER BY 1")
    assert dropped == [("dumps", 1), ("stats", 1)]

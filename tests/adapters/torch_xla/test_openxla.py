"""torch.compile's openxla backend, with PJRT_DEVICE=CPU."""

from functools import partial

import pytest
import torch
import torch_xla
from torch_xla.debug import metrics

from debug_agent import adapters
from tests.adapters.torch.compiled.cases import (
    Compiles,
    Net,
    assert_same,
    batch,
    probe,
    recorded,
    train,
)

openxla = partial(torch.compile, backend="openxla", fullgraph=True)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch_xla.device()  # autograd only knows the devices that were there at its first backward pass
    torch.compiler.reset()


def train_on_xla(model, call, steps):
    """How many graphs each step executed."""
    optimizer, executions = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(steps):
        x = batch(step, "xla")
        torch_xla.sync(wait=True)
        metrics.clear_metrics()
        call(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync(wait=True)
        assert adapters.flush()
        executions.append(metrics.metric_data("ExecuteTime")[0])
    return executions


def test_b10_sites_forward_and_backward_match_eager_pytorch(watch):
    watch(probe(), model := Net())
    train(model)
    expected = recorded(watch)
    watch(probe(), model := Net().to("xla"))
    compiles = Compiles()
    train_on_xla(model, openxla(model), 2)
    assert_same(recorded(watch), expected)
    assert (compiles.graphs, compiles.breaks) == (1, 0)


def test_an_edit_to_armed_sites_adds_no_execution_and_is_not_traced_again(watch):
    plain = Net(1).to("xla")
    unwatched = train_on_xla(plain, openxla(plain), 2)[-1]
    torch.compiler.reset()
    armed = '[compile]\narm = "**"\n'
    watch(armed, model := Net(1).to("xla"))
    compiles, compiled = Compiles(), openxla(model)
    assert train_on_xla(model, compiled, 2)[-1] == unwatched
    watch.edit(armed + probe("blocks.0.up", ["output", "grad"], ["stats"]))
    assert train_on_xla(model, compiled, 2)[-1] == unwatched
    assert watch.values("SELECT tensor FROM stats ORDER BY seq") == ["output", "grad"] * 2
    assert compiles.graphs == 1


def test_each_new_set_of_open_taps_costs_one_xla_compilation(watch):
    watch(probe("y", ["output"], ["stats"]) + "every = 2")
    compiled, compilations = openxla(lambda x: adapters.inspect(x * 2, "y") + 1), []
    for _ in range(4):
        before = metrics.counter_value("DynamoExtractCompiledGraph") or 0
        compiled(batch(0, "xla"))
        compilations.append(metrics.counter_value("DynamoExtractCompiledGraph") - before)
        adapters.step()
        torch_xla.sync(wait=True)
    assert compilations == [1, 1, 0, 0]
    assert watch.values("SELECT step FROM stats ORDER BY seq") == [0, 2]


def test_an_edit_to_other_sites_costs_one_recompilation_and_status_says_so(watch):
    watch("", model := Net(1).to("xla"))
    compiles, compiled = Compiles(), openxla(model)
    train_on_xla(model, compiled, 1)
    watch.edit(probe("blocks.0.up", ["output"], ["stats"]))
    train_on_xla(model, compiled, 3)
    assert watch.values("SELECT step FROM stats ORDER BY seq")[-2:] == [2, 3]
    assert compiles.graphs == 2
    assert "blocks.0.up had no tap" in watch.status()["frameworks"]["torch"]


def test_notes_scopes_and_steps(watch):
    watch(probe("outer.y", ["output"], ["stats"]))

    @openxla
    def work(x, index):
        with adapters.scope("outer"):
            y = adapters.inspect(x * 2, "y")
        adapters.note(total=y.sum(), index=index, next=index + 1)
        adapters.step()
        return y + 1

    for index in range(3):
        result = work(torch.full((2,), float(index)).to("xla"), index)
        torch_xla.sync(wait=True)
        assert result.tolist() == [2 * index + 1] * 2
    assert watch.values("SELECT step, max FROM stats ORDER BY seq") == [(0, 0), (1, 2), (2, 4)]
    notes = "SELECT list(number ORDER BY key) FROM notes GROUP BY step ORDER BY step"
    assert watch.values(notes) == [[0, 1, 0], [1, 2, 4], [2, 3, 8]]


def test_a_tapped_graph_goes_on_after_detach(watch):
    watch(probe(), model := Net(1).to("xla"))
    loss = openxla(model)(batch(0, "xla")).sum()
    adapters.detach()
    loss.backward()
    (reference := Net(1))(batch()).sum().backward()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(found.grad.cpu(), expected.grad)

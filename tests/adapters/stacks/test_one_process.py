"""What needs no second rank."""

import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from debug_agent import adapters
from debug_agent.adapters.torch.training.ties import Stretch
from tests.adapters.stacks.training import Model, adam, batch, loss_of, unsharded


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_the_slices_of_a_stretch_hold_its_elements_at_their_places(shape, data):
    whole = torch.arange(int(np.prod(shape))).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    stop = data.draw(st.integers(start, whole.numel()))
    buffer = torch.arange(start - 3, stop + 2)
    parts = Stretch(tuple(shape), start, stop).within(buffer, at=3)
    assert [n for part, _ in parts for n in part.flatten().tolist()] == list(range(start, stop))
    for part, shard in parts:
        box = tuple(slice(at, at + n) for at, n in zip(shard.offset, part.shape, strict=True))
        assert torch.equal(whole[box], part)


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_fused_optimizers_gradients_are_stored_unscaled(watch, unscales_first):
    expected, model, scaler = unsharded(Model()), Model(), torch.amp.GradScaler("cpu", 1024)
    watch('[probe.p]\nmatch = "*"\ntensors = ["weight_grad"]\nactions = ["dump"]')
    optimizer = adam(model, fused=True)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model(batch(step)))).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    rows = watch.dumps()
    assert len(rows) == 12
    for row in rows:
        wanted = expected[row["step"], row["site"], "weight_grad", row["path"]]
        np.testing.assert_allclose(row["value"], wanted, atol=1e-5)


def test_state_that_belongs_to_no_parameter_is_mentioned(watch):
    watch('[probe.p]\nmatch = "**"\ntensors = ["optimizer_state"]')
    model, masters = Model(), Model()
    optimizer = adam(masters)
    loss_of(model(batch(0))).backward()
    for weight, master in zip(model.parameters(), masters.parameters(), strict=True):
        master.grad = weight.grad
    optimizer.step()
    assert "cannot be tied" in watch.probe("p")["note"]


def test_a_collectives_result_is_read_only_once_the_program_has_waited(watch):
    watch('[probe.p]\nmatch = "*"')
    awaited, ignored = (AsyncCollectiveTensor(torch.zeros(2, 2)) for _ in range(2))
    adapters.inspect(awaited, "awaited")
    adapters.inspect(ignored, "ignored")
    assert not (awaited.completed or ignored.completed)
    awaited.elem.fill_(3)  # the collective ends
    awaited.view(4).sum()
    adapters.step()
    assert watch.values("SELECT site, mean FROM stats") == [("awaited", 3)]
    assert "did not wait" in watch.probe("p")["note"]


def test_a_library_that_has_changed_leaves_the_rest_working(watch, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", ModuleType("deepspeed"))
    watch('[probe.p]\nmatch = "up"')
    Model()(batch(0))
    assert len(watch.stats()) == 1
    assert "incompatible with this version of deepspeed" in str(watch.status())

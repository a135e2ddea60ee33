"""The tensor `unclipped_grad`, against the float64 gradient of the same model."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

PROBE = '[probe.p]\nmatch = "**"\ntensors = ["unclipped_grad"]\nactions = ["stats", "dump"]\n'
LIMIT = 1e-3


def by_hand(weights):
    norm = torch.cat([weight.grad.ravel() for weight in weights]).norm()
    for weight in weights:
        weight.grad.data *= LIMIT / norm
    get_total_norm([weight.grad for weight in weights])  # for a log


def replacing(weights):
    for weight in weights:
        weight.grad = weight.grad.clamp(-LIMIT, LIMIT)


CLIPS = {
    "nothing": lambda weights: None,
    "norm": lambda weights: clip_grad_norm_(weights, LIMIT),
    "value": lambda weights: clip_grad_value_(weights, LIMIT),
    "given norm": lambda ws: clip_grads_with_norm_(ws, LIMIT, get_total_norm([w.grad for w in ws])),
    "by hand": by_hand,
    "replacing": replacing,
}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def loss_of(model, x):
    return (model(x) - 1).square().mean()


def exact(model, x):
    twin = make_model().double()
    twin.load_state_dict(model.state_dict())
    gradients = torch.func.grad(
        lambda weights: (torch.func.functional_call(twin, weights, x.double()) - 1).square().mean()
    )(dict(twin.named_parameters()))
    return {name: gradient.detach().numpy() for name, gradient in gradients.items()}


def train(clip, scales=False, fused=False, before_step=lambda step: None):
    """Each step accumulates two passes. Returns each step's losses, weights and batch."""
    model, scaler = make_model(), torch.amp.GradScaler("cpu", enabled=scales)
    optimizer, history = torch.optim.Adam(model.parameters(), fused=fused), []
    for step in range(3):
        x, losses = torch.randn(8, 3), []
        optimizer.zero_grad()
        for half in x.chunk(2):
            losses.append(loss := loss_of(model, half) / 2)
            scaler.scale(loss).backward()
        history.append(([loss.item() for loss in losses], copy.deepcopy(model), x))
        if clip != "nothing":
            scaler.unscale_(optimizer)
        CLIPS[clip](list(model.parameters()))
        before_step(step)
        scaler.step(optimizer)
        scaler.update()
    return history


def check(watch, expected):
    """`expected` holds the gradients by step."""
    rows = watch.dumps("tensor = 'unclipped_grad'")
    found = {(row["step"], f"{row['site']}.{row['path']}"): row["value"] for row in rows}
    assert len(rows) == len(found)
    assert set(found) == {(step, name) for step in expected for name in expected[step]}
    for (step, name), value in found.items():
        np.testing.assert_allclose(value, expected[step][name], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("clip", "scales", "fused"),
    [(clip, False, False) for clip in CLIPS]
    + [("norm", True, False), ("by hand", True, False), ("nothing", True, True)],
)
def test_it_is_accumulated_and_unscaled_but_not_clipped(watch, clip, scales, fused):
    plain = train(clip, scales, fused)
    expected = {step: exact(model, x) for step, (_, model, x) in enumerate(plain)}
    watch(PROBE)
    assert [step[0] for step in train(clip, scales, fused)] == [step[0] for step in plain]
    check(watch, expected)


def test_an_edit_turns_it_on_and_off_and_other_steps_copy_nothing(watch, monkeypatch):
    _, model, x = train("by hand")[1]
    expected, copied, clone = {1: exact(model, x)}, [], torch.clone
    monkeypatch.setattr(torch, "clone", lambda tensor: copied.append(1) or clone(tensor))
    watch()
    train("by hand", before_step=lambda step: watch.edit("" if step else PROBE))
    check(watch, expected)
    assert len(copied) == 2 * len(expected[1])


def test_clipping_in_a_closure_and_after_averaging_by_hand(watch):
    def closure():
        for half in x.chunk(2):
            loss_of(model, half).backward()
        for weight in model.parameters():
            weight.grad /= 2
        clip_grad_norm_(model.parameters(), LIMIT)

    model, x = make_model(), torch.randn(8, 3)
    expected = {0: exact(model, x)}
    watch(PROBE, model)
    torch.optim.SGD(model.parameters(), 0.1).step(closure)
    check(watch, expected)


def test_another_models_backward_pass_does_not_bring_the_clipping_in(watch):
    model, other, x = make_model(), nn.Linear(3, 1), torch.randn(8, 3)
    expected, optimizer = {0: exact(model, x)}, torch.optim.SGD(model.parameters(), 0.1)
    watch(PROBE.replace("**", "{0,2}"), model)
    loss_of(model, x).backward()
    by_hand(list(model.parameters()))
    other(x).sum().backward()
    optimizer.step()
    check(watch, expected)


def test_a_rule_sees_what_clipping_hides(watch):
    rule = '[rule.{0}]\nwhen = "threshold"\ntensors = ["{0}"]\nstat = "l2"\nabove = 0.01\n'
    watch(rule.format("unclipped_grad") + rule.format("weight_grad"))
    train("norm")
    fired = {rule["name"]: rule["fired"] for rule in watch.status()["rules"]}
    assert fired == {"unclipped_grad": 1, "weight_grad": 0}


def test_clipping_still_compiles_whole(watch):
    model, x = make_model(), torch.randn(8, 3)
    expected, optimizer = {0: exact(model, x)}, torch.optim.SGD(model.parameters(), 0.1)
    watch(PROBE, model)
    loss_of(model, x).backward()
    torch.compile(CLIPS["norm"], backend="eager", fullgraph=True)(list(model.parameters()))
    optimizer.step()
    check(watch, expected)

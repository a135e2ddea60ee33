"""The tensors `update` and `buffer`, and the column `mode`."""

import torch
from torch import nn

from tests.reference import assert_statistics


def test_updates_and_buffers_agree_with_the_programs_own(watch):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    optimizer, expected = torch.optim.AdamW(model.parameters()), []
    watch('[probe.p]\nmatch = "**"\ntensors = ["update", "buffer"]\nevery = 2')
    for _ in range(3):
        weight, mean = model[0].weight.detach().clone(), model[1].running_mean.clone()
        model(torch.randn(5, 3)).pow(3).sum().backward()
        optimizer.step()
        expected.append([mean.numpy(), (model[0].weight.detach() - weight).numpy()])
    rows = watch.stats("(site, path) IN (('0', 'weight'), ('1', 'running_mean'))")
    assert [(row["step"], row["tensor"]) for row in rows] == [
        (step, tensor) for step in (0, 2) for tensor in ("buffer", "update")
    ]
    for row, array in zip(rows, expected[0] + expected[2], strict=True):
        assert_statistics(row, array)


def test_evaluation_rows_are_told_from_training_rows(watch):
    model, teacher = nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    watch('[probe.p]\nmatch = "0"\ntensors = ["output", "grad"]')
    for _ in range(2):
        with torch.no_grad():
            model.eval()(torch.ones(2))
        output = model.train()(torch.ones(2))
        with torch.no_grad():
            target = teacher(torch.ones(2))
        nn.MSELoss()(output, target).backward()
        optimizer.step()
    assert [(row["tensor"], row["mode"]) for row in watch.stats()] == 2 * [
        ("output", "eval"),
        ("output", "train"),
        ("grad", "train"),
    ]

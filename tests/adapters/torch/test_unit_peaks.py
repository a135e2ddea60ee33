"""The tensor `unit_peaks`, against NumPy on the module's own output."""

import numpy as np
import pytest
import torch
from torch import nn

from debug_agent import adapters
from debug_agent.agent.analysis.why import why
from tests.reference import assert_statistics

PROBE = '[probe.p]\nmatch = "**"\ntensors = ["unit_peaks"]\nactions = ["stats", "dump"]\n'


def peaks(output, axis):
    values = np.abs(np.moveaxis(output.detach().double().numpy(), axis, -1))
    return values.reshape(-1, values.shape[-1]).max(0)


def test_units_are_channels_after_a_convolution_and_else_the_last_axis(watch):
    """Every size is 6, so no shape gives the axis away."""
    torch.manual_seed(0)
    convolving = nn.Sequential(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6), nn.ReLU())
    model = nn.Sequential(convolving, nn.Linear(6, 6), nn.ReLU(inplace=True))
    model[1].bias.data[:2] = -100
    x, expected = torch.randn(6, 6, 6), {}
    names = {module: name or "<root>" for name, module in model.named_modules()}

    def keep(module, _inputs, output):
        expected[names[module]] = peaks(output, 1 if names[module].startswith("0") else -1)

    hooks = [module.register_forward_hook(keep) for module in names]
    plain = model(x)
    for hook in hooks:
        hook.remove()
    watch(PROBE, model)
    assert torch.equal(model(x), plain)
    assert {row["site"] for row in watch.dumps()} == set(expected)
    for row in watch.dumps():
        np.testing.assert_array_equal(row["value"], expected[row["site"]], err_msg=row["site"])
    assert watch.values("SELECT zeros, numel FROM stats WHERE site = '2'") == [(2, 6)]


@pytest.mark.parametrize("form", ["eager", "compiled", "vmap"])
def test_an_edit_turns_it_on(watch, form):
    model, x = nn.Sequential(nn.Linear(3, 5), nn.ReLU()).bfloat16(), torch.randn(4, 2, 3).bfloat16()
    run = {"compiled": torch.compile(model, backend="aot_eager"), "vmap": torch.vmap(model, 1, 1)}
    plain = run[form](x) if form == "vmap" else model(x)
    watch("", model)
    for step in range(2):
        adapters.step(step)
        assert torch.equal(run.get(form, model)(x), plain)
        watch.edit(PROBE)
    (row,) = watch.stats("site = '1'")
    assert (row["step"], row["shape"], row["path"]) == (1, [5], "")
    assert_statistics(row, peaks(plain, -1))


def test_nan_shows_and_integers_have_no_units(watch):
    watch(PROBE)
    adapters.inspect((torch.tensor([[-3, 0, torch.nan], [2, 0, 1]]), torch.arange(3)), "pair")
    (row,) = watch.dumps()
    np.testing.assert_array_equal(row["value"], [3, 0, np.nan])


def test_a_masks_inf_is_no_fault_but_a_nan_is(watch):
    model = nn.Sequential(nn.Threshold(0, -torch.inf), nn.Softmax(-1), nn.Linear(2, 2))
    watch(PROBE + '[rule.r]\nwhen = "nonfinite"\ntensors = ["unit_peaks"]', model)
    for x in ([1.0, -1], [1.0, -1], [-1.0, -1]):
        model(torch.tensor([x]))
    adapters.detach()
    fault = why(watch.agent.store(), watch.run).fault
    assert fault["step"] == 2

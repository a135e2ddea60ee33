"""Watching changes no bit, graph, output or exit code, whichever part of PyTorch is in use."""

import json
import re
import sys

import pytest
import torch
from torch import nn

from debug_agent import adapters
from tests.adapters.torch import features
from tests.harness import Agent

EVERYTHING = """
    [probe.all]
    match = "**"
    actions = ["stats", "checksum", "trace", "name"]
    tensors = ["input", "output", "grad", "weight", "weight_grad", "optimizer_state"]
    [probe.dumps]
    type = "LayerNorm"
    actions = "dump"
    tensors = ["output", "grad"]
    [probe.ops]
    op = "*"
    tensors = ["output", "grad"]
    [rule.large]
    when = "threshold"
    stat = "absmax"
    above = 1e30
    then = "dump"
    [rule.nan]
    when = "nonfinite"
    then = "dump"
    [graph.all]
    [step]
    source = "user"
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    agent, env = Agent(tmp_path_factory.mktemp("features")), {"DEBUG_AGENT_STRICT": None}
    try:
        agent.start(EVERYTHING)
        command = [sys.executable, "-P", features.__file__]
        bare, watched = (agent.execute([*command, *more], None, env) for more in ([], ["attach"]))
        yield (
            bare,
            watched,
            agent.status()["ranks"][0],
            agent.values("SELECT DISTINCT step FROM stats"),
        )
    finally:
        agent.close()


@pytest.mark.parametrize("name", features.FEATURES)
def test_the_same_bits_graphs_and_warnings(runs, name):
    number = list(features.FEATURES).index(name)
    bare, watched = (json.loads(run.stdout.splitlines()[number]) for run in runs[:2])
    assert watched == bare
    assert number in runs[3]


def test_the_same_output_and_exit_code_and_no_problem(runs):
    bare, watched, status, _ = runs
    time_and_pid = re.compile(r"(?m)^[IWE]\d{4} \S+ \d+")  # of a line that PyTorch logs
    assert time_and_pid.sub("", watched.stderr) == time_and_pid.sub("", bare.stderr), watched.stderr
    assert (bare.returncode, watched.returncode, status["problems"]) == (7, 7, [])


def test_a_fused_layer_keeps_its_nan_and_status_says_what_is_not_seen(watch):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    x, bias = torch.randn(4, 5, 8), torch.randn(5, 5)
    watch('[probe.inside]\nmatch = "linear1"\n[probe.layer]\nmatch = "<root>"', layer)
    assert layer(x, bias).isfinite().all() and layer.eval()(x, bias).isfinite().all()
    assert watch.probe("inside")["note"] is None
    with torch.no_grad():
        assert layer(x, bias).isnan().all()  # the fused op takes the bias for a mask
    assert [(row["step"], row["site"], row["nan"]) for row in watch.stats()] == [
        *((step, site, 0) for step in (0, 1) for site in ("linear1", "<root>")),
        (2, "<root>", x.numel()),
    ]
    assert "one fused op" in watch.probe("inside")["note"]
    assert watch.probe("layer")["note"] is None
    adapters.detach()
    assert "modules" not in vars(nn.TransformerEncoderLayer)


def test_only_an_op_probe_changes_a_decomposition_and_status_says_so(watch):
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.linalg.svdvals(x)

    expected = (model := Spectrum())(x := torch.randn(30, 30))
    watch('[probe.p]\nmatch = "**"', model)
    assert torch.equal(model(x), expected) and len(watch.stats()) == 1
    watch('[probe.p]\nop = "*"', model)
    torch.testing.assert_close(model(x), expected)
    assert "last bits" in watch.probe("p")["note"]

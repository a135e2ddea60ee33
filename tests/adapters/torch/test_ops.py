"""Op sites, spans and profiler ranges."""

import numpy as np
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Tanh()

    def forward(self, x):
        first = x @ x
        second = self.inner(first) @ x
        return second.exp()


FIRST_LINE = Block.forward.__code__.co_firstlineno + 1


def test_ops_are_named_by_enclosing_site_and_ordinal(watch):
    x = torch.randn(2, 2, requires_grad=True)
    config = (
        '[probe.p]\nmatch = "0"\nop = "aten.mm"\nactions = "dump"\ntensors = ["output", "grad"]'
    )
    watch(config, model := nn.Sequential(Block(), Block()))
    (output := model[0](x)).sum().backward()
    model[1](x)
    dumps = {(d["site"], d["tensor"]): d["value"] for d in watch.dumps()}
    assert {site for site, _ in dumps} == {"0:aten.mm#0", "0:aten.mm#1"}
    np.testing.assert_array_equal(dumps["0:aten.mm#0", "output"], (x @ x).detach())
    np.testing.assert_array_equal(dumps["0:aten.mm#1", "grad"], output.detach())
    source = watch.values("SELECT source FROM sites WHERE site = '0:aten.mm#1'")
    assert source == [f"{__file__}:{FIRST_LINE + 1}"]


def test_ops_by_source_line(watch):
    watch(f'[probe.p]\nsource = "test_ops.py:{FIRST_LINE + 1}-{FIRST_LINE + 2}"', model := Block())
    model(torch.ones(2, 2))
    sites = [row["site"] for row in watch.stats()]
    assert sites == ["inner:aten.tanh#0", "<root>:aten.mm#1", "<root>:aten.exp#0"]


def test_spans_nest(watch):
    watch('[probe.p]\nmatch = "**"\nactions = "trace"', model := Block())
    model(torch.ones(2, 2))
    outer, inner = watch.rows("FROM spans ORDER BY seq")
    assert (outer["site"], inner["site"], watch.stats()) == ("<root>", "inner", [])
    assert outer["start_ns"] <= inner["start_ns"]
    assert outer["duration_ns"] > inner["duration_ns"]


def test_names_are_ranges_in_the_profiler(watch):
    watch('[probe.p]\nmatch = "*.inner"\nactions = "name"', model := nn.Sequential(Block()))
    with torch.profiler.profile() as profile:
        model(torch.ones(2, 2))
    (named,) = [event for event in profile.events() if event.name == "0.inner"]
    assert [child.name for child in named.cpu_children] == ["aten::tanh"]

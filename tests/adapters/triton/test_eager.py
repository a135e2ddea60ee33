"""The whole path through the kernel: its rows, what a step costs, and what it keeps for a rule."""

import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from debug_agent import adapters
from debug_agent.adapters.core.session import session
from debug_agent.adapters.torch.cuda import launches, memory, ring
from tests.harness import wait_for
from tests.reference import assert_statistics

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

ALL = '[probe.p]\nmatch = "**"\n'
RULE = '[rule.r]\nwhen = "nonfinite"\nthen = ["dump"]\n'
KEY = "step", "site", "tensor", "path", "phase", "call", "dtype", "shape"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.second(self.first(x).relu())


def train(model, steps=2, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.linspace(-1, 1, 12).view(3, 4)).square().sum().backward()
        optimizer.step()
    return optimizer


def test_the_rows_are_those_of_the_cpu_path(watch, gpu, monkeypatch):
    config = ALL + (
        'actions = ["checksum"]\n'
        'tensors = ["input", "output", "grad", "weight", "weight_grad", "optimizer_state"]'
    )
    watch(config, model := Model())
    train(model)
    rows = watch.stats()
    assert "cpu is measured by the Triton kernel" in watch.status()["frameworks"]["torch"]
    monkeypatch.delenv("DEBUG_AGENT_PORTABLE")
    watch(config, model := Model())
    train(model)
    assert len(rows) > 40
    for row, expected in zip(rows, watch.stats(), strict=True):
        exact = *KEY, "numel", "nan", "inf", "zeros", "min", "max", "checksum"
        assert [row[key] for key in exact] == [expected[key] for key in exact]
        close = "mean", "std", "l2"
        assert [row[k] for k in close] == pytest.approx([expected[k] for k in close], abs=1e-6)


def test_a_step_costs_a_launch_a_tensor_one_copy_no_memory_and_no_wait(watch, gpu):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).bfloat16()
    watch(ALL + 'tensors = ["input", "output", "weight"]', model)
    x = torch.ones(4, 6, dtype=torch.bfloat16).T[::2]
    for _ in range(2):
        adapters.inspect(x, "x")
        model(x)
        adapters.step()
    watch.stats()
    gpu.launches.clear()
    gpu.running.clear()  # so that a wait would never end
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        adapters.inspect(x, "x")
        adapters.step()
    model(x)
    adapters.step()
    gpu.running.set()
    ops = [event.name for event in profiled.events() if event.cpu_parent is None]
    assert [op for op in ops if op not in ("aten::slice", "aten::alias")] == ["aten::copy_"]
    assert not any(event.cpu_memory_usage > 0 for event in profiled.events())
    # The four parameters share a launch. Eight inputs and outputs are four tensors.
    assert [name for name, _ in gpu.launches] == [
        *["measure_many", "measure"],
        *["measure_many", *["measure"] * 4],
    ]
    assert len(watch.stats("step = 3")) == 4 + 8
    assert threading.current_thread().name not in gpu.queries


def test_side_streams_are_waited_for_and_have_their_own_scratch(watch, gpu, monkeypatch):
    watch(ALL)
    adapters.inspect(torch.ones(1), "first")
    scratch, launch = {}, launches.measure
    monkeypatch.setattr(
        launches, "measure", lambda *a: (scratch.update({gpu.stream: a[1].scratch}), launch(*a))
    )
    for stream in ("default", "side", "other"):
        with gpu.on(stream):
            adapters.inspect(torch.ones(3), stream)
    adapters.step()
    assert len(watch.stats()) == 4
    assert gpu.awaited == set(range(len(gpu.launches)))
    assert len(set(scratch.values())) == 3


def test_each_device_has_its_own_ring(watch, gpu):
    watch(ALL)
    rings = session.runtime.frameworks.adapters["torch"].measurer.rings
    first, second = (rings.of(torch.device("cpu", index)) for index in (0, 1))
    promises = [
        rings.measure(own, torch.full([2], v), False, None, False)
        for own, v in [(first, 1.0), (second, 2.0)]
    ]
    adapters.flush()
    maxima = []
    for promise in promises:
        promise(lambda packed: maxima.append(np.frombuffer(packed)[5]), pytest.fail)
    assert (first is not second, maxima) == (True, [1, 2])


def test_freed_storage_is_not_read(watch, gpu):
    watch(ALL)
    (freed := torch.ones(1000)).untyped_storage().resize_(0)
    adapters.inspect(freed, "freed")
    assert watch.values("SELECT shape, mean FROM stats") == [([1000], None)]
    assert not gpu.launches


def test_the_ring_wraps_around_and_counts_what_finds_no_room(watch, gpu):
    watch(ALL)
    own = session.runtime.frameworks.adapters["torch"].measurer.rings.of(torch.device("cpu"))
    own._sent, own._arrived = memory.RING_ROWS - 2, 2  # the device is nearly a whole ring behind
    for value in range(6):
        adapters.inspect(torch.tensor(value), "x")
    assert watch.values("SELECT mean FROM stats ORDER BY seq") == [0, 1, 2, 3]
    assert (watch.probe("p")["dropped"], watch.probe("p")["note"]) == (2, ring.FULL)


@pytest.mark.parametrize("failure", ["raises", "disagrees", "raises later"])
def test_a_kernel_that_fails_is_replaced_by_array_operations(watch, gpu, monkeypatch, failure):
    watch(ALL)
    if failure == "raises later":
        adapters.inspect(torch.ones(1), "first")
    launch = launches.measure

    def broken(source, *rest):
        if "raises" in failure:
            raise RuntimeError("no compiler")
        launch(source._replace(numel=source.numel - 1), *rest)

    monkeypatch.setattr(launches, "measure", broken)
    adapters.inspect(x := torch.arange(7.0), "x")
    assert_statistics(*watch.stats("site = 'x'"), x.numpy())
    said = watch.status()["frameworks"]["torch"]
    assert "measured by array operations" in said
    assert ("no compiler" if "raises" in failure else "its numel is 39999") in said


def arena():
    rings = session.runtime.frameworks.adapters["torch"].measurer.rings
    return rings.of(torch.device("cpu")).arena.memory


def test_a_rule_copies_and_reads_inputs_only_after_a_bad_reading(watch, gpu):
    model = Model()
    watch(RULE + 'hold_bytes = "1MB"\ncooldown = 0', model)
    optimizer = train(model, 1)
    watch.stats()
    arena()[memory.ARENA_HEADER_BYTES :] = 7
    train(model, 1, optimizer)
    watch.stats()
    assert arena()[memory.ARENA_HEADER_BYTES :].eq(7).all()
    model.second.weight.data[0, 0] = torch.nan
    weight = model.second.weight.detach().clone()
    given = model.first.forward(torch.linspace(-1, 1, 12).view(3, 4)).relu().detach()
    train(model, 1, optimizer)
    assert watch.values("SELECT step, site FROM events WHERE kind = 'rule'") == [(2, "second")]
    held = watch.dumps("step = 2 AND phase = 'forward'")
    dumps = {(d["tensor"], d["path"]): d["value"] for d in held}
    assert set(dumps) == {("output", ""), ("input", "0"), ("weight", "weight"), ("weight", "bias")}
    np.testing.assert_array_equal(dumps["input", "0"], given)
    np.testing.assert_array_equal(dumps["weight", "weight"], weight)  # from before the update
    assert np.isnan(dumps["output", ""]).sum() == 3
    inputs = watch.values("SELECT step, site FROM stats WHERE tensor = 'input' AND step > 0")
    assert sorted(inputs) == [(2, "<root>"), (2, "second")]
    assert not arena()[: memory.ARENA_HEADER_BYTES].any()


def test_a_threshold_keeps_a_strided_tensor_and_a_parameter(watch, gpu):
    model = Model()
    rule = """
        [rule.{0}]
        when = "threshold"
        tensors = ["{0}"]
        above = 50
        then = ["dump"]
        hold_bytes = "1MB"
    """
    watch(rule.format("output") + rule.format("weight"), model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    adapters.inspect(x := -torch.arange(60.0).view(6, 10).T[1::2], "x")
    model.second.bias.data[1] = -51
    model(torch.ones(4))
    optimizer.step()
    dumps = {(d["rule"], d["site"], d["path"]): d["value"] for d in watch.dumps("step = 0")}
    np.testing.assert_array_equal(dumps["output", "x", ""], x)
    np.testing.assert_array_equal(dumps["weight", "second", "bias"], model.second.bias.detach())


def test_spans_are_timed_on_the_device_and_read_later(watch, gpu):
    class Slow(nn.Module):
        def forward(self, x):
            gpu.clock += 60_000  # milliseconds
            return x

    watch(ALL + 'actions = ["trace"]', model := Slow())
    gpu.running.clear()
    with adapters.scope("outer"):
        model(torch.ones(1))
    adapters.step()
    wait_for(lambda: gpu.queries, "the reader to ask")
    gpu.running.set()
    spans = watch.values("SELECT site, duration_ns, thread FROM spans ORDER BY site")
    assert spans == [
        (site, 60 * 10**9, threading.current_thread().name) for site in ("<root>", "outer")
    ]

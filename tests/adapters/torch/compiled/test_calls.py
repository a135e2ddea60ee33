"""`inspect`, `scope`, `note` and `step` inside compiled code."""

from functools import partial

import numpy as np
import pytest
import torch

from debug_agent import adapters
from tests.adapters.torch.compiled.cases import Compiles, probe

whole = partial(torch.compile, backend="aot_eager", fullgraph=True)
STATS = probe(tensors=["output"], actions=["stats"])


@adapters.scope("inner")
def decorated(x):
    return adapters.inspect(x + 1, "y")


def everything(x, index, label):
    with adapters.scope("outer"):
        y = decorated(adapters.inspect(x * 2, "y"))
    adapters.note(total=y.sum(), index=index, label=label, fixed=1.5)
    adapters.step()
    return y


def test_they_break_no_graph_when_not_attached():
    assert whole(everything)(torch.ones(2), 0, "a").tolist() == [3, 3]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_they_work_in_one_graph_whatever_the_noted_values(watch, backend):
    watch(STATS)
    compiles, compiled = Compiles(), torch.compile(everything, backend=backend, fullgraph=True)
    for index in range(3):
        compiled(torch.full((2,), float(index)), index, f"batch {index}")
    assert compiles.graphs == 1
    assert watch.values("SELECT step, site, max FROM stats ORDER BY seq") == [
        row for i in range(3) for row in [(i, "outer.y", 2 * i), (i, "outer.inner.y", 2 * i + 1)]
    ]
    notes = watch.values("SELECT key, number, text FROM notes WHERE step = 2 ORDER BY seq")
    assert notes == [
        ("total", 10, None),
        ("index", 2, None),
        ("label", None, "batch 2"),
        ("fixed", 1.5, None),
    ]


def test_a_scope_around_the_call_prefixes_names_without_a_recompile(watch):
    watch(STATS)
    compiles, compiled = Compiles(), whole(lambda x: adapters.inspect(x * 2, "y"))
    for name in "ab":
        with adapters.scope(name):
            compiled(torch.ones(2))
    assert watch.values("SELECT site FROM stats ORDER BY seq") == ["a.y", "b.y"]
    assert compiles.graphs == 1


def test_a_step_number_that_the_graph_computes(watch):
    watch(STATS)

    @whole
    def work(x, epoch):
        adapters.step(epoch * 10)
        return adapters.inspect(x * 2, "y")

    for epoch in (2, 3, 4):
        work(torch.ones(2), epoch)
    assert watch.values("SELECT step FROM stats ORDER BY seq") == [20, 30, 40]


def test_calls_that_are_all_that_follows_a_graph_break(watch):
    watch(probe(tensors=["output", "grad"], actions=["stats"]))

    @torch.compile(backend="aot_eager")
    def work(x):
        y = x * 2
        torch._dynamo.graph_break()
        adapters.inspect(y, "y")
        torch._dynamo.graph_break()
        (y * 3).sum().backward()
        adapters.step()
        return y

    for _ in range(2):
        work(torch.ones(2, requires_grad=True))
    rows = watch.values("SELECT step, tensor, max FROM stats ORDER BY seq")
    assert rows == [(0, "output", 2), (0, "grad", 3), (1, "output", 2), (1, "grad", 3)]


def test_calls_from_a_function_that_dynamo_gave_up_on(watch):
    watch(STATS)

    @torch.compile(backend="aot_eager")
    def work(x):
        for index in range(10):
            torch._dynamo.graph_break()
            x = adapters.inspect(x + 1, f"y{index}")
            adapters.step()
        return x

    compiles = Compiles()
    work(torch.zeros(2))
    rows = watch.values("SELECT step, site, max FROM stats ORDER BY seq")
    assert rows == [(index, f"y{index}", index + 1) for index in range(10)]
    assert compiles.graphs == 0


def test_the_users_own_graph_break_inside_a_scope(watch):
    watch(STATS)

    def part(x):
        return adapters.inspect(x + 1, "y")

    @torch.compile(backend="aot_eager")
    def work(x):
        with adapters.scope("outer"):
            x = part(x)
            torch._dynamo.graph_break()
            x = part(x)
        return part(x)

    work(torch.zeros(2))
    rows = watch.values("SELECT site, max FROM stats ORDER BY seq")
    assert rows == [("outer.y", 1), ("outer.y", 2), ("y", 3)]


def test_extras_reach_the_callback(watch):
    records = []
    adapters.register_callback("keep", records.append)
    watch('[probe.p]\nmatch = "y"\nactions = ["call"]\ncallback = "keep"')
    compiled = whole(lambda x, tag: adapters.inspect(x * 2, "y", x + 1, tag, 7))
    for tag in "ab":
        compiled(torch.ones(2), tag)
    assert adapters.flush()
    assert [record.extras[1:] for record in records] == [("a", 7), ("b", 7)]
    np.testing.assert_array_equal(records[0].extras[0], [2, 2])


def test_a_name_is_never_read_as_code(watch):
    name = "a'] or \"\n#{x}\U0001f600"
    watch(STATS, model := torch.nn.Sequential())
    model.add_module(name, torch.nn.Tanh())
    whole(lambda x: adapters.inspect(model(x), name + "!"))(torch.ones(2))
    assert watch.values("SELECT site FROM stats ORDER BY seq") == [name, "<root>", name + "!"]


@pytest.mark.parametrize(
    ("call", "message"),
    [(lambda x: adapters.note(x=x), "note a scalar"), (lambda x: adapters.step(-1), "step number")],
)
def test_a_wrong_argument_is_reported(watch, monkeypatch, call, message):
    monkeypatch.delenv("DEBUG_AGENT_STRICT")
    watch()
    whole(lambda x: (call(x), x + 1))(torch.ones(2))
    assert message in watch.status()["problems"][0]

"""`[explain] compilations` under torch.compile."""

import inspect
from functools import partial

import pytest
import torch

from tests.adapters.torch.compiled.cases import Compiles, Net, batch

EXPLAIN = '[explain]\ncompilations = true\nprint_ranks = "0"'
compile_ = partial(torch.compile, backend="eager")


def events(watch, kind):
    return watch.rows("SELECT * FROM events WHERE kind = ? ORDER BY seq", kind)


def line_with(text, function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def scaled(x, mode):
    return x * (2 if mode == "double" else 3)


@pytest.mark.parametrize(
    ("x", "mode", "cause", "detail"),
    [
        (torch.ones(3), "double", "a shape changed", "expected 2, actual 3"),
        (torch.ones(2).double(), "double", "a dtype changed", "Double"),
        (torch.ones(2, requires_grad=True), "double", "gradient mode changed", "requires_grad"),
        (torch.ones(2), "triple", "a Python value changed", "mode == 'double'"),
    ],
)
def test_a_recompile_says_what_changed_and_who_called(watch, capsys, x, mode, cause, detail):
    watch(EXPLAIN)
    compiles, compiled = Compiles(), compile_(scaled)
    compiled(torch.ones(2), "double")
    compiled(x, mode)
    called = f"{__file__}:{inspect.currentframe().f_lineno - 1}"
    first, second = events(watch, "compilation")
    assert compiles.graphs == 2
    assert (first["cause"], second["cause"]) == ("first call", cause)
    assert detail in second["message"]
    definition, caller = second["frames"].splitlines()[:2]
    assert definition == f"{line_with('def ', scaled)} in scaled"
    assert caller.startswith(called)
    assert second["graph"]
    assert second["duration_ns"] > 0
    assert f"compilation: {cause}" in capsys.readouterr().out


def test_a_change_of_training_mode(watch):
    watch(EXPLAIN, model := torch.nn.Sequential(torch.nn.Dropout()))
    compiled = compile_(lambda x: model(x) + 1)
    compiled(batch())
    model.eval()
    compiled(batch())
    assert events(watch, "compilation")[-1]["cause"] == "training mode changed"


def test_the_recompile_limit(watch):
    watch(EXPLAIN)
    with torch._dynamo.config.patch(recompile_limit=1):
        for mode in ("double", "triple"):
            compile_(scaled)(torch.ones(2), mode)
    assert events(watch, "compilation")[-1]["cause"] == "not compiled again"


def printing(x):
    print("here")
    return x + 1


def branching(x):
    y = printing(x * 2)
    if y.sum() > 0:
        return y - 1
    return y


def looping(x):
    for _ in range(2):
        print("in a loop")
        x = x + 1
    return x


def test_graph_breaks_have_the_users_line(watch):
    watch(EXPLAIN)
    compile_(branching)(torch.ones(2))
    compile_(looping)(torch.ones(2))
    found = events(watch, "graph_break")
    assert [row["frames"].splitlines()[0] for row in found] == [
        f"{line_with('print(', printing)} in printing",
        f"{line_with('if y', branching)} in branching",
        f"{line_with('print(', looping)} in looping",
    ]
    assert found[0]["frames"].splitlines()[1] == f"{line_with('y =', branching)} in branching"
    assert "print" in found[0]["message"]
    assert "Data-dependent branching" in found[1]["cause"]


def test_the_break_that_fullgraph_refuses_is_stored_and_still_raised(watch):
    watch(EXPLAIN)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compile_(printing, fullgraph=True)(torch.ones(2))
    (row,) = events(watch, "graph_break")
    assert row["frames"].startswith(line_with("print(", printing))


def test_it_can_be_switched_on_mid_run(watch):
    watch("", model := Net(1))
    compiled = compile_(model)
    compiled(batch())
    watch.edit(EXPLAIN)
    compiled(batch()[:2])
    (row,) = events(watch, "compilation")
    assert (row["step"], row["cause"]) == (1, "a shape changed")

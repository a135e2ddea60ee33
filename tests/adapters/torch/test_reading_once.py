"""A tensor that passes several sites is read once, but only where it cannot have changed."""

import numpy as np
import pytest
import torch
from torch import nn

from debug_agent.adapters.sdk import current_adapter
from tests.reference import assert_statistics

BOTH_ENDS = '[probe.p]\nmatch = "**"\ntensors = ["input", "output"]'

either_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])

WRITES = {
    "in place": lambda x: x.mul_(torch.nan),
    "through data": lambda x: x.data.fill_(torch.nan),
    "through numpy": lambda x: x.detach().numpy().fill(np.nan),
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


def reads():
    return current_adapter("torch").measurer.native.reads


def nans(watch):
    return {(row["site"], row["tensor"]): row["nan"] for row in watch.stats()}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Identity()

    def forward(self, x):
        x = self.first(x)
        return self.second(x)


@either_mode
def test_an_output_is_also_the_next_input_and_the_parents_output(watch, mode):
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), Pair())
    values, x = {}, torch.randn(2, 3)
    hooks = [
        module.register_forward_hook(lambda _, args, y, n=name: values.update({n: (*args, y)}))
        for name, module in model.named_modules(prefix="")
    ]
    model(x)
    for hook in hooks:
        hook.remove()
    watch(BOTH_ENDS, model)
    with mode():
        model(x)
    rows = watch.stats()
    assert (len(rows), reads()) == (14, 5)  # the input, and what each leaf returns
    for row in rows:
        expected = values[row["site"].replace("<root>", "")][row["tensor"] == "output"]
        assert_statistics(row, expected.detach().numpy())


def test_a_gradient_is_read_once_unless_a_hook_of_the_users_comes_between(watch):
    watch('[probe.p]\nmatch = "**"\ntensors = ["grad"]', model := nn.Sequential(Pair()))
    model(torch.ones(3)).sum().mul(2).backward()
    assert {row["mean"] for row in watch.stats("step = 0")} == {2}
    model(torch.ones(3)).backward(torch.ones(3))
    before = reads()
    model(torch.ones(3)).backward(torch.ones(3))
    assert (len(watch.stats("step = 2")), reads() - before) == (4, 1)

    def spoil(_module, _args, output):
        output.register_hook(lambda gradient: gradient.data.fill_(torch.nan))

    model[0].second.register_forward_hook(spoil)
    model(torch.ones(3)).backward(torch.ones(3))
    found = {row["site"]: row["nan"] for row in watch.stats("step = 3")}
    assert found == {"0.first": 0, "0.second": 0, "0": 3, "<root>": 3}


@either_mode
@each_write
def test_a_write_by_the_parent_is_seen(watch, mode, write):
    class Parent(Pair):
        def forward(self, x):
            x = self.first(x)
            write(x)
            x = self.second(x)
            x.data.zero_()
            return x

    watch(BOTH_ENDS, model := Parent())
    with mode():
        model(torch.ones(3))
    found = nans(watch)
    assert [found["first", "output"], found["second", "input"], found["<root>", "output"]] == [
        0,
        3,
        0,
    ]


@either_mode
@each_write
def test_a_write_by_a_child_is_seen(watch, mode, write):
    class Child(nn.Module):
        def forward(self, x):
            write(x)
            return x

    for config in (BOTH_ENDS, '[probe.p]\nmatch = ["<root>", "0"]'):
        watch(config, model := nn.Sequential(nn.Linear(3, 3), Child()))
        with mode():
            model(torch.ones(3))
        found = nans(watch)
        assert (found["0", "output"], found["<root>", "output"]) == (0, 3)
        assert found.get(("1", "output"), 3) == 3


@each_write
@pytest.mark.parametrize("where", ["hook", "pre-hook", "global hook", "forward", "outside"])
def test_a_write_between_the_children_of_a_sequential_is_seen(watch, write, where):
    def spoil(module, args, output=None):
        if module is not model and (module is first) == (output is not None):
            write(args[0] if output is None else output)

    def by_hand(x):
        write(x := first(x))
        return second(x)

    model = nn.Sequential(first := nn.Linear(3, 3), second := nn.Identity())
    register = {
        "hook": first.register_forward_hook,
        "pre-hook": lambda hook: second.register_forward_pre_hook(hook, prepend=True),
        "global hook": nn.modules.module.register_module_forward_pre_hook,
    }.get(where, nn.Identity().register_forward_hook)
    watch(BOTH_ENDS, model)
    model(torch.ones(3))
    if where == "forward":
        model.forward = by_hand
    with register(spoil):
        (by_hand if where == "outside" else model)(torch.ones(3))
    assert [row["nan"] for row in watch.stats("site = '1' AND tensor = 'input'")] == [0, 3]


@pytest.mark.parametrize("how", ["insert", "swap"])
def test_a_write_by_a_child_that_was_added_unannounced_is_seen(watch, how):
    watch(BOTH_ENDS, model := nn.Sequential(nn.Linear(3, 3), nn.Identity(), last := nn.Identity()))
    model(torch.ones(3))
    spoiler = nn.Threshold(1e9, torch.nan, inplace=True)
    model.insert(2, spoiler) if how == "insert" else model._modules.update({"1": spoiler})
    assert model(torch.ones(3)).isnan().all() and model[-1] is last
    assert [row["nan"] for row in watch.stats("site = '2' AND tensor = 'input'")] == [0, 3]


@either_mode
def test_a_rule_blames_a_module_that_spoils_its_input_in_place(watch, mode):
    class Log(nn.Module):
        def forward(self, x):
            return x.log_()

    watch('[rule.r]\nwhen = "nonfinite"', model := nn.Sequential(nn.Tanh(), Log()))
    with mode():
        model(-torch.ones(3)), model(torch.ones(3))
    assert watch.values("SELECT step, site FROM events WHERE kind = 'rule'") == [(0, "1")]


def test_a_parameter_whose_memory_was_freed_is_not_read(watch):
    watch('[probe.p]\nmatch = "**"', model := nn.Identity())
    freed = torch.ones(1 << 12)[1 << 11 :]
    freed.untyped_storage().resize_(0)
    model(freed)
    assert [(row["numel"], row["mean"]) for row in watch.stats()] == [(1 << 11, None)]

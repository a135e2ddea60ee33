"""Edits, `[compile] arm`, attaching late, and what `status` says when a tap is impossible."""

import gc
import sys
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

from debug_agent import adapters
from debug_agent.agent.analysis.why import why
from tests.adapters.torch.compiled.cases import Compiles, Net, batch, probe, train

whole = partial(torch.compile, backend="aot_eager", fullgraph=True)
NOTHING_ARMED = "[compile]\narm = []\n"


class Trainer:
    """One optimizer throughout, as steps follow the first one."""

    def __init__(self, model, call):
        self.call, self.optimizer = call, torch.optim.SGD(model.parameters(), lr=0.1)

    def step(self, edit=None):
        """An edit that arrives during a step applies from the next."""
        self.call(batch()).square().mean().backward()
        if edit is not None:
            edit()
        self.optimizer.step()


def fired(watch):
    return watch.values("SELECT step, site, tensor FROM stats ORDER BY seq")


def stats(match, *tensors):
    return probe(match, tensors or ["output"], ["stats"])


def test_with_inductor_an_edit_causes_no_recompile(watch):
    watch("", model := Net(1))
    trainer = Trainer(model, torch.compile(model, fullgraph=True))
    trainer.step(lambda: watch.edit(stats("blocks.0.up", "output", "grad")))
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.step(lambda: watch.edit(stats("{gate,<root>}", "input", "output")))
        trainer.step(lambda: watch.edit(""))
        trainer.step()
    assert fired(watch) == [
        (1, "blocks.0.up", "output"),
        (1, "blocks.0.up", "grad"),
        (2, "<root>", "input"),
        (2, "gate", "output"),
        (2, "<root>", "output"),
    ]


def test_a_graph_outlives_detach_and_serves_the_next_attach(watch):
    watch(stats("blocks.0.up"), model := Net(1))
    compiles, trainer = Compiles(), Trainer(model, whole(lambda x: model(x)))
    trainer.step()
    adapters.detach()
    trainer.step()
    watch(stats("again.blocks.0.act"), {"again": model})
    trainer.step()
    assert fired(watch) == [(0, "again.blocks.0.act", "output")]
    assert compiles.graphs == 1


def taps_in(config, watch):
    graphs = []
    watch(config, model := Net())
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)(batch())
    return sum("tap" in node.name for node in graphs[0].graph.nodes)


@pytest.mark.parametrize(
    ("config", "modules"),
    [
        ("", 6),
        (NOTHING_ARMED, 0),
        ('[compile]\narm = "blocks.*"', 2),
        (NOTHING_ARMED + stats("**.act") + "enabled = false", 2),
    ],
)
def test_arm_chooses_the_modules_and_inspect_sites_always_get_a_tap(watch, config, modules):
    assert taps_in(config, watch) == 2 * modules + 2


def test_nothing_is_armed_by_default_off_the_cpu(watch):
    graphs = []
    watch("", model := Net().to("meta"))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    compiled(batch(0, "meta"))
    assert sum("tap" in node.name for node in graphs[0].graph.nodes) == 2


def test_an_edit_to_an_unarmed_site_costs_one_recompile_and_loses_no_step(watch):
    explained = NOTHING_ARMED + "[explain]\ncompilations = true\n"
    watch(explained, model := Net(1))
    compiles, trainer = Compiles(), Trainer(model, whole(model))
    trainer.step(lambda: watch.edit(explained + stats("blocks.0.up")))
    trainer.step()
    trainer.step()
    assert fired(watch) == [(1, "blocks.0.up", "output"), (2, "blocks.0.up", "output")]
    assert compiles.graphs == 2
    assert "forward at step 1: blocks.0.up had no tap" in watch.status()["frameworks"]["torch"]
    causes = watch.values("SELECT cause FROM events WHERE kind = 'compilation' ORDER BY seq")
    assert causes == ["first call", "probes changed"]


def test_a_shared_graph_is_armed_for_a_block_that_did_not_trace_it(watch):
    watch(NOTHING_ARMED + stats("blocks.2.act"), model := Net(3))
    for block in model.blocks:
        block.compile(backend="aot_eager")
    compiles = Compiles()
    with torch.no_grad():
        model(batch())
    assert fired(watch) == [(0, "blocks.2.act", "output")]
    assert compiles.graphs == 1


@pytest.mark.parametrize("prepare", [whole, lambda model: whole(lambda x: model(x))])
def test_b9_attach_after_the_model_was_compiled_and_has_run(watch, prepare):
    model = Net(1)
    trainer = Trainer(model, prepare(model))
    trainer.step()
    watch(stats("{gate,blocks.0.up}"), model)
    trainer.step()
    assert fired(watch) == [(0, "blocks.0.up", "output"), (0, "gate", "output")]
    assert "compiled before attach()" in watch.status()["frameworks"]["torch"]


def test_b9_attach_after_a_compiled_model_has_been_collected(watch):
    def call(kind, x):
        return x * kind.factor

    whole(call)(type("Passing", (), {"factor": 2}), batch())
    gc.collect()
    assert [entry.code for entry in _debug_get_cache_entry_list(call.__code__)] == [None]
    watch(stats("gate"), model := Net(1))
    whole(model)(batch())
    assert fired(watch) == [(0, "gate", "output")]


def test_b9_status_says_what_to_do_if_recompiling_is_forbidden(watch):
    model = Net(1)
    trainer = Trainer(model, whole(model))
    trainer.step()
    with torch.compiler.set_stance("fail_on_recompile"):
        watch(stats("{blocks.0.up,<root>}"), model)
        trainer.step()
    assert "before the first call" in watch.probe("p")["note"]
    assert fired(watch) == [(0, "<root>", "output")]


def test_b9_without_probes_nothing_is_compiled_again(watch):
    model = Net(1)
    trainer = Trainer(model, whole(lambda x: model(x)))
    trainer.step()
    compiles = Compiles()
    watch("", model)
    trainer.step()
    assert compiles.graphs == 0


def test_a_backend_that_refuses_taps_gets_the_plain_graph(watch):
    def picky(graph, _inputs):
        if any("tap" in node.name for node in graph.graph.nodes):
            raise NotImplementedError("an unknown op")
        return graph.forward

    watch(stats("blocks.0.up"), model := Net(1))
    torch.testing.assert_close(torch.compile(model, backend=picky)(batch()), Net(1)(batch()))
    assert "an unknown op" in watch.probe("p")["note"]


def test_a_backends_own_failure_reaches_the_user(watch):
    def broken(_graph, _inputs):
        raise KeyError("their bug")

    watch("", model := Net(1))
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="their bug"):
        torch.compile(model, backend=broken)(batch())
    assert watch.status()["problems"] == []


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.inner(x), lambda x: x * 2, [x])


class Mapping(Branching):
    def forward(self, x):
        return torch.vmap(lambda row: self.inner(row))(x)


@pytest.mark.parametrize(("kind", "why"), [(Branching, "cond"), (Mapping, "torch.func")])
def test_where_no_tap_can_go_the_model_runs_and_status_says_why(watch, kind, why):
    model = kind()
    expected = model.inner(batch(1))
    watch(stats("inner"), model)
    torch.testing.assert_close(whole(model)(batch(1)), expected)
    assert why in watch.probe("p")["note"]


def test_a_site_inside_an_autograd_function(watch):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return adapters.inspect(x * 2, "y")

        @staticmethod
        def backward(context, gradient):
            return gradient * 2

    watch(stats("y"))
    x = torch.ones(2, requires_grad=True)
    whole(lambda x: Double.apply(x) + 1)(x).sum().backward()
    assert x.grad.tolist() == [2, 2]
    assert "autograd.Function" in watch.probe("p")["note"]


def test_with_compiled_autograd_only_gradients_go_untapped(watch):
    (reference := Net(1))(batch()).sum().backward()
    watch(stats("blocks.0.up", "output", "grad"), model := Net(1))
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda x: model(x).sum().backward(), backend="aot_eager")(batch())
    torch.testing.assert_close(model.blocks[0].up.bias.grad, reference.blocks[0].up.bias.grad)
    assert fired(watch) == [(0, "blocks.0.up", "output")]
    assert "compiled autograd" in watch.probe("p")["note"]


def test_a_tensor_subclass_passes_untapped(watch):
    from torch.testing._internal.two_tensor import TwoTensor

    watch(stats("y"))
    result = whole(lambda x: adapters.inspect(x * 2, "y") + 1)(TwoTensor(batch(), batch(1)))
    torch.testing.assert_close(result.b, batch(1) * 2 + 1)
    assert "subclasses" in watch.probe("p")["note"]


def test_op_probes_are_told_that_compiled_ops_are_not_sites(watch):
    watch('[probe.p]\nmatch = "blocks.**"\nop = "aten.tanh"', model := Net(1))
    train(model, 1, whole(model))
    assert "not sites" in watch.probe("p")["note"]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_none_of_our_ops(watch, strict):
    expected = torch.export.export(Net(), (batch(),), strict=strict).graph
    watch(probe(), model := Net())
    whole(model)(batch())
    found = torch.export.export(model, (batch(),), strict=strict).graph
    assert [node.target for node in found.nodes] == [node.target for node in expected.nodes]


def test_a_rule_names_the_compiled_module_that_overflows_and_dumps_its_input(watch):
    model = Net()
    with torch.no_grad():
        model.blocks[1].up.bias.fill_(3.4e38)
        model.blocks[1].up.weight.fill_(1e37)
    expected = model.blocks[0](batch()).detach()
    watch('[rule.r]\nwhen = "nonfinite"\nmatch = "**"\nthen = ["log", "dump"]', model)
    model.blocks[1].act = nn.Identity()
    train(model, 1, torch.compile(model, fullgraph=True))
    (dump,) = watch.dumps("site = 'blocks.1.up' AND tensor = 'input'")
    torch.testing.assert_close(torch.tensor(dump["value"]), expected)
    fault = why(watch.agent.store(), watch.run).fault
    assert (fault["site"], fault["phase"], fault["kind"]) == ("blocks.1.up", "forward", "inf")


def test_a_rule_finds_a_gradient_that_turns_nan_inside_the_compiled_backward(watch):
    class Root(nn.Module):
        def forward(self, x):
            return (x * 0).sqrt()

    model = nn.Sequential(nn.Linear(4, 4), Root(), nn.Linear(4, 4))
    watch('[rule.r]\nwhen = "nonfinite"\nmatch = "**"', model)
    train(model, 1, whole(model))
    assert adapters.flush()
    fault = why(watch.agent.store(), watch.run).fault
    assert (fault["site"], fault["step"], fault["phase"]) == ("1", 0, "backward")


def test_a_recompiles_rule_needs_no_explain_section(watch):
    watch('[rule.r]\nwhen = "recompiles"\ncount = 3\nwindow = 10', model := Net(1))
    compiled = torch.compile(model, backend="eager", dynamic=False)
    for rows in range(1, 6):
        compiled(torch.ones(rows, 4))
    assert "a shape changed" in watch.values("SELECT message FROM events WHERE kind = 'rule'")[0]


def test_a_graph_from_inductors_cache_reports_under_the_new_names(watch, monkeypatch):
    # PyTorch does not cache graphs with effects yet; this is for the day that it does.
    monkeypatch.setattr(torch.ops.higher_order.with_effects, "_cacheable", True)
    for name in ("first", "second"):
        torch.compiler.reset()
        watch(stats("*"), model := nn.Sequential(OrderedDict({name: nn.Linear(4, 4, bias=False)})))
        Compiles()
        with torch.no_grad():
            torch.compile(model, fullgraph=True)(batch())
        assert fired(watch) == [(0, name, "output"), (0, "<root>", "output")]
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == 1


def test_under_run_with_no_code_change(agent):
    agent.write(stats("1", "output", "grad"))
    source = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        loss = torch.compile(lambda x: model(x).sum(), backend="aot_eager", fullgraph=True)
        for _ in range(2):
            loss(torch.ones(1, 2)).backward()
    """
    agent.run(sys.executable, agent.script(source))
    assert agent.values("SELECT step, site, tensor FROM stats ORDER BY seq") == [
        (step, "1", tensor) for step in (0, 1) for tensor in ("output", "grad")
    ]

"""`instrument_module`, on plain IRModules and on those from torch.export."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tvm
from torch import nn
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

from debug_agent import adapters
from debug_agent.adapters.tvm import InstrumentModule, instrument_module
from tests.adapters.tvm.building import (
    EVERYTHING,
    HIDDEN,
    RAISED,
    RESULT,
    Mlp,
    X,
    assert_close,
    export,
    forward,
    fused,
    kernels,
    line_of,
    machine,
    tensors,
)

BOTH_ENDS = EVERYTHING + '\ntensors = ["input", "output"]'
GELU = '[probe.gelu]\nop = "aten.gelu"\nactions = ["dump"]'


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.up = nn.Linear(4, 8)
        self.drop = nn.Dropout()
        self.down = nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = nn.functional.gelu(hidden)
        return x + self.down(self.drop(hidden))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.act = nn.Tanh()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        x = self.act(self.act(x))
        return {"logits": x * 2, "state": (x,)}


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def program(net):
    rows = torch.export.Dim("rows", max=16)
    return torch.export.export(net, (torch.from_numpy(X),), dynamic_shapes=[{0: rows}])


@pytest.fixture(scope="module")
def imported(program):
    return from_exported_program(program)


def keyed(dumps):
    return {(r["site"], r["tensor"], r["path"], r["call"]): r["value"] for r in dumps}


def assert_same_records(ours, eager):
    assert list(ours) == list(eager)
    for key, value in ours.items():
        assert_close(value, eager[key])


def eager_records(watch, config, model):
    watch(config, model)
    with torch.no_grad():
        model(torch.from_numpy(X))
    return keyed(watch.dumps())


@pytest.mark.parametrize("pipeline", [lambda mod: mod, fused], ids=["default", "fused"])
def test_modules_have_the_names_lines_and_values_of_eager_pytorch(watch, net, imported, pipeline):
    sites = "SELECT site, type, source FROM sites WHERE site ~ '^(blocks[.][^:]*|act)$' ORDER BY 1"
    eager, eager_sites = eager_records(watch, BOTH_ENDS, net), watch.values(sites)
    adapters.detach()
    vm = machine(pipeline(instrument_module(imported)))
    watch(BOTH_ENDS)
    vm["main"](*tensors(X))
    assert_same_records(keyed(watch.dumps()), eager)
    assert watch.values(sites) == eager_sites


def test_ops_are_sites_with_their_lines_after_an_edit(watch, net, program):
    eager = eager_records(watch, GELU, net)
    watch("")
    vm = machine(instrument_module(program))
    vm["main"](*tensors(X[:2]))
    watch.edit(GELU)
    vm["main"](*tensors(X))
    assert_same_records(keyed(watch.dumps()), eager)
    assert watch.values("SELECT site, source FROM sites WHERE type = 'aten.gelu' ORDER BY 1") == [
        (f"blocks.{index}:aten.gelu#0", line_of(Block, "gelu")) for index in range(2)
    ]


def test_off_it_runs_the_same_fused_kernels_and_gives_the_same_bits(watch, imported):
    plain = machine(fused(imported))
    probed = machine(fused(instrument_module(imported)))
    watch(EVERYTHING + '\nsteps = "100-"')

    def ran(vm):
        names = kernels(vm, lambda: results.append(vm["main"](*tensors(X))[0].numpy().tobytes()))
        return [name.rstrip("0123456789") for name in names if name.startswith("fused_")]

    results = []
    assert ran(probed) == ran(plain) != []
    assert results[0] == results[1]


def test_what_is_not_armed_has_no_tap_and_status_says_so(watch, imported):
    arm = '[compile]\narm = "blocks.0.*"\n'
    watch(arm + '[probe.later]\nmatch = "act"\nenabled = false')
    vm = machine(instrument_module(imported, ops=False))
    vm["main"](*tensors(X))
    probes = '[probe.up]\nmatch = "blocks.*.up"\n[probe.later]\nmatch = "act"\n'
    watch.edit(arm + probes + GELU)
    vm["main"](*tensors(X))
    assert watch.values("SELECT site FROM stats ORDER BY seq") == ["blocks.0.up", "act", "act"]
    assert "blocks.1.up has no tap" in watch.probe("up")["note"]
    assert "blocks.0:aten.gelu#0 has no tap" in watch.probe("gelu")["note"]
    assert not watch.probe("later")["note"]


def test_spans_nest_like_the_modules(watch, imported):
    watch('[probe.time]\nmatch = "blocks.0.**"\nactions = ["trace"]')
    machine(instrument_module(imported))["main"](*tensors(X))
    spans = watch.rows("SELECT * FROM spans ORDER BY seq")
    assert [span["site"].rpartition(".")[2] for span in spans] == [
        "0",
        "norm",
        "up",
        "drop",
        "down",
    ]
    assert 0 < sum(span["duration_ns"] for span in spans[1:]) < spans[0]["duration_ns"]


def test_names_survive_earlier_passes_and_parameters_as_inputs(watch, net, program):
    eager = eager_records(watch, EVERYTHING, net)
    watch(EVERYTHING)
    mod, parameters = relax.frontend.detach_params(
        from_exported_program(program, keep_params_as_input=True)
    )
    passes = [relax.transform.DecomposeOpsForInference(), relax.transform.LegalizeOps()]
    vm = machine(tvm.transform.Sequential([*passes, InstrumentModule()])(mod))
    vm["main"](*tensors(X), *parameters["main"])
    assert_same_records(keyed(watch.dumps()), eager)


class Pair(nn.Module):
    def forward(self, x):
        first, second = x + 1, x * 2
        return second, first


class UsesPair(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = Pair()

    def forward(self, x):
        a, b = self.pair(x)
        return a - b


@pytest.mark.parametrize(("kept", "paths"), [((), ["#0", "#1"]), (("pair",), ["1", "0"])])
def test_several_outputs_have_true_paths_only_if_the_export_kept_them(watch, kept, paths):
    program = torch.export.export(
        UsesPair(), (torch.from_numpy(X),), preserve_module_call_signature=kept
    )
    watch(EVERYTHING)
    machine(instrument_module(program))["main"](*tensors(X))
    values = {row["path"]: row["value"] for row in watch.dumps("site = 'pair'")}
    assert_close(values[paths[0]], X + 1)
    assert_close(values[paths[1]], X * 2)


def test_a_condition_records_the_branch_taken_within_one_step(watch):
    class Choice(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda v: v.exp(), lambda v: v * 3, (x,))

    program = torch.export.export(Choice(), (torch.from_numpy(X),))
    watch(EVERYTHING)
    vm = machine(instrument_module(program))
    for sign in (1, -1):
        vm["main"](*tensors(sign * np.abs(X)))
    dumps = watch.dumps()
    assert [(row["step"], row["site"].split("_branch")[0]) for row in dumps] == [
        (0, "cond_true"),
        (0, "<root>"),
        (1, "cond_false"),
        (1, "<root>"),
    ]
    assert_close(dumps[3]["value"], -3 * np.abs(X))


@pytest.mark.parametrize("first", [lambda mod: mod, relax.transform.LegalizeOps()])
def test_any_other_module_has_a_site_for_each_binding(watch, first):
    watch(BOTH_ENDS)
    mod = first(export(Mlp()))
    text = str(mod)
    assert_close(forward(machine(instrument_module(mod))), RESULT)
    assert str(mod) == text
    calls = [b for b in mod["forward"].body.blocks[0].bindings if isinstance(b.value, relax.Call)]
    outputs = watch.dumps("tensor = 'output'")
    assert [row["site"] for row in outputs] == [f"forward.{b.var.name}" for b in calls]
    raised, hidden = watch.dumps("site = 'forward.relu'")
    assert_close(raised["value"], RAISED)
    assert_close(hidden["value"], HIDDEN)


def test_bindings_in_branches_and_after_a_shape_known_only_at_run_time(watch):
    builder, size = relax.BlockBuilder(), tvm.tirx.Var("size", "int64")
    x = relax.Var("x", relax.TensorType([6], "float32"))
    flag = relax.Var("flag", relax.TensorType([], "bool"))
    with builder.function("main", [x, flag]):
        distinct = builder.match_cast(relax.op.unique(x), relax.TensorType([size], "float32"))
        branches = relax.op.exp(distinct), relax.op.negative(distinct)
        builder.emit_func_output(builder.emit(relax.If(flag, *branches)))
    watch('[probe.some]\ntype = "relax.{exp,negative}"\nactions = ["dump"]\nsteps = "0-1"')
    vm = machine(instrument_module(builder.get()))
    data = np.array([1, 1, 2, 2, 3, 3], "float32")
    results = [vm["main"](*tensors(data, choice)).numpy() for choice in (True, False, True)]
    for result, expected in zip(results, [np.exp([1, 2, 3]), [-1, -2, -3]] * 2, strict=False):
        assert_close(result, expected)
    assert [row["value"].tolist() for row in watch.dumps()] == [r.tolist() for r in results[:2]]


def test_bad_input_is_refused(net):
    with pytest.raises(TypeError, match="an IRModule or an ExportedProgram, not a Net"):
        instrument_module(net)
    with pytest.raises(ValueError, match="no Relax function"):
        instrument_module(tvm.IRModule())


def test_the_disable_switch_leaves_the_module_alone(imported, monkeypatch):
    monkeypatch.setenv("DEBUG_AGENT_DISABLE", "1")
    assert instrument_module(imported) is imported


def test_graph_sections_list_a_function_once_with_its_origins(watch, imported):
    watch(
        '[graph.full]\nmsg = "as imported"\nshow_src = true\nshow_spec = true\n'
        "show_full_path = true\n[graph.bare]\nshow_src = false\nshow_spec = false\n"
        '[graph.torch]\nshow_src = true\nshow_all_frames = true\npath_filter = "linear"'
    )
    machine(instrument_module(imported))
    rows = watch.rows("SELECT * FROM graphs WHERE framework = 'tvm' ORDER BY name")
    bare, full, filtered = (row["listing"] for row in rows)
    assert full.startswith("as imported\nfunction main:\n  %x = input  # float32[")
    code = "hidden = nn.functional.gelu(hidden)"
    assert f"in blocks.1 (Block), from aten.gelu\n      {line_of(Block, 'gelu')}: {code}\n" in full
    assert "       4  relax.matmul\n" in bare
    assert "epsilon=" in bare
    assert not any(word in bare for word in (".py", "#", "debug_agent"))
    assert "  linear.py:" in filtered
    assert "test_module.py" not in filtered


def test_graph_sections_list_what_is_exported_and_what_is_compiled(watch):
    watch("[graph.all]")
    machine(fused(export(Mlp())))
    exported, compiled = watch.rows("SELECT * FROM graphs ORDER BY seq")
    assert "%relu = relax.nn.relu(%matmul)" in exported["listing"]
    assert "= fused_matmul_relu(%x, " in compiled["listing"]
    assert exported["graph"] != compiled["graph"]


def test_a_step_that_another_thread_ends_loses_no_output(watch):
    def end_the_step_elsewhere(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(adapters.step).result()
        return x

    tvm.register_global_func("tests.interleave", end_the_step_elsewhere, override=True)
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([3, 4], "float32"))
    with builder.function("main", [x]):
        call = relax.call_pure_packed("tests.interleave", x, ty_args=x.ty)
        builder.emit_func_output(builder.emit(relax.op.negative(builder.emit(call, "same"))))
    watch('[probe.p]\nmatch = "main.same"\ntensors = ["input", "output"]')
    machine(instrument_module(builder.get()))["main"](*tensors(X))
    assert watch.values("SELECT tensor FROM stats ORDER BY seq") == ["input", "output"]

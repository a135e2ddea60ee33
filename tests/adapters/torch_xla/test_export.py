"""`export_stablehlo`. Origins are judged by the source, the fx graph and torch_xla's printer."""

import json
import linecache
import os
import re

import pytest
import torch
import torch_xla
from torch import nn
from torch_xla import stablehlo

from debug_agent.adapters.torch_xla import export_stablehlo
from debug_agent.adapters.torch_xla.export.bytecode import read_module
from tests.adapters.torch_xla.lazy_programs import here, mlp


class Adds(nn.Module):
    LINES = (here(3), here(4), here(5))

    def forward(self, a, b):
        a += 1
        b += 2
        return a + b


def exported(model, *inputs):
    return torch.export.export(model.eval(), inputs)


def printed_ops(text):
    """Each single-line op of a function, with its location's JSON or None."""
    found = []
    for op, rest in re.findall(r'^    %\S+ = "?([\w.]+)(.*[^{(\n])$', text, re.MULTILINE):
        label = re.search(r' loc\(("(?:[^"\\]|\\.)*")', rest)
        found.append((op, label and json.loads(json.loads(label[1]))))
    return found


def test_three_adds_point_at_their_three_lines(tmp_path):
    program = export_stablehlo(exported(Adds(), torch.ones(2), torch.ones(2)))
    program.save(tmp_path)
    loaded = stablehlo.StableHLOGraphModule.load(tmp_path)
    text = loaded.get_stablehlo_text().decode()
    adds = [origin for op, origin in printed_ops(text) if op == "stablehlo.add"]
    assert sorted(origin["source"] for origin in adds) == list(Adds.LINES)
    assert {(o["module"], o["function"], o["aten"]) for o in adds} == {
        ("<root>", "add_", "aten.add.Tensor"),
        ("<root>", "add", "aten.add.Tensor"),
    }
    saved = json.loads((tmp_path / "origins.json").read_text())
    assert saved == program.origins == type(program).load(tmp_path).origins
    for key, origin in saved.items():
        (line,) = re.findall(f"{key.removeprefix('main/')} = {origin['op']} .*", text)
        assert line.endswith('("{}":{}:0))'.format(*origin["source"].split(":")))
    assert all(line.encode() in loaded.get_stablehlo_bytecode() for line in Adds.LINES)
    assert loaded(torch.tensor([1.0, 2]), torch.tensor([3.0, 4])).tolist() == [7, 9]


def test_it_is_torch_xlas_usual_program_and_leaves_no_setting_behind():
    model, x = mlp(), torch.randn(3, 4)
    source = exported(model, x)
    before = str(source), dict(os.environ), stablehlo.XLAExportInterpreter
    program = export_stablehlo(source)
    assert (str(source), dict(os.environ), stablehlo.XLAExportInterpreter) == before
    assert not torch_xla._XLAC._get_ir_debug()
    usual = stablehlo.exported_program_to_stablehlo(source)
    assert isinstance(program, stablehlo.StableHLOGraphModule)
    bare = re.sub(r" loc\(.*", "", program.get_stablehlo_text())
    assert bare.partition("\n")[2] == usual.get_stablehlo_text().partition("\n")[2]
    assert torch.equal(program(x).cpu(), usual(x).cpu())


def test_meta_keys_survive_decomposition_whatever_they_hold():
    source = exported(mlp(), torch.ones(3, 4))
    awkward = 'a "b"\\ \n é <XLA_MLIR_DEBUGINFO_END>; c'
    for node in source.graph.nodes:
        if node.name == "linear_1":
            node.meta["note"] = {"text": awkward, 1: (float("inf"), torch.int8)}
    options = stablehlo.StableHLOExportOptions(include_human_readable_text=False)
    program = export_stablehlo(source, options, ["note"])
    dots = [o for o in program.origins.values() if o["op"] == "stablehlo.dot_general"]
    assert [(o["module"], o["target"], o["aten"], o["meta"]) for o in dots] == [
        ("0", "aten.linear.default", "aten.addmm.default", {}),
        (
            "2",
            "aten.linear.default",
            "aten.addmm.default",
            {"note": {"text": awkward, "1": ["inf", "torch.int8"]}},
        ),
    ]
    assert program.get_stablehlo_text() is None


class Regions(nn.Module):
    def forward(self, x):
        values, places = x.sort()
        same = values.clone().view(values.shape)
        return same.cumsum(1), places, x.argmax(1), x.amax(0)


def test_ops_with_regions_or_several_results_keep_their_own_line():
    program = export_stablehlo(exported(Regions(), torch.randn(3, 4)))
    functions = {o["op"]: o["function"] for o in program.origins.values()}
    assert (functions["stablehlo.sort"], functions["stablehlo.reduce_window"]) == ("sort", "cumsum")
    reduces = {o["function"] for o in program.origins.values() if o["op"] == "stablehlo.reduce"}
    assert reduces == {"argmax", "amax"}
    assert not re.search(r"[{(] loc\(", program.get_stablehlo_text())


def resnet18():
    import torchvision

    return torchvision.models.resnet18(), torch.randn(1, 3, 32, 32)


def distilgpt2():
    """The published architecture, with random weights."""
    from transformers import GPT2Config, GPT2LMHeadModel

    class Logits(GPT2LMHeadModel):
        def forward(self, tokens):
            return super().forward(tokens, use_cache=False).logits

    return Logits(GPT2Config(n_layer=6)), torch.randint(50257, (1, 8))


@pytest.mark.parametrize("build", [resnet18, distilgpt2])
def test_every_compute_op_of_a_real_model_has_its_module_and_line(build):
    model, x = build()
    source = exported(model, x)
    program = export_stablehlo(source)
    nodes = {node.name: node for node in source.graph.nodes}
    text = program.get_stablehlo_text()
    results = re.findall(r'^    (%\w+)\S* = "?stablehlo\.(?!constant)', text, re.MULTILINE)
    assert len(results) > 50
    assert [result for result in results if f"main/{result}" not in program.origins] == []
    for result in results:
        origin = program.origins[f"main/{result}"]
        meta = nodes[origin["node"]].meta
        assert origin["module"] == (list(meta["nn_module_stack"].values())[-1][0] or "<root>")
        file, _, line = origin["source"].rpartition(":")
        assert f'"{file}", line {line},' in meta["stack_trace"]
        assert "/site-packages/torch/" not in file
        assert linecache.getline(file, int(line))
    # Each layer with a weight matrix has exactly one product, whatever was labelled around it.
    weighted = ("Conv2d", "Linear", "Conv1D")
    products = [
        origin["module"]
        for origin in program.origins.values()
        if origin["op"] in ("stablehlo.convolution", "stablehlo.dot_general")
        and origin["module_type"] in weighted
    ]
    layers = [name for name, m in model.named_modules() if type(m).__name__ in weighted]
    assert sorted(products) == sorted(layers)
    with torch.no_grad():
        torch.testing.assert_close(program(x).cpu(), model(x), atol=1e-4, rtol=1e-3)


def test_the_bytecode_is_read_as_torch_xla_prints_it_with_dynamic_shapes(agent):
    """With XLA_HLO_DEBUG set from the start, the text's locations are torch_xla's own work."""
    printed = agent.python(
        """
        import json, torch
        from debug_agent.adapters.torch_xla import export_stablehlo
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.GELU(), torch.nn.Softmax(1))
        shapes = ({0: torch.export.Dim("batch")},)
        source = torch.export.export(model, (torch.ones(4, 2),), dynamic_shapes=shapes)
        program = export_stablehlo(source)
        print(json.dumps([program.get_stablehlo_text(), program.origins]))
        """,
        env={"XLA_HLO_DEBUG": 1, "EXPERIMENTAL_XLA_UNBOUNDED_DYNAMISM": 1},
    )
    text, origins = json.loads(printed.stdout)
    theirs = dict(re.findall(r"^    (%\w+) = .*\\22node\\22: \\22(\w+)", text, re.MULTILINE))
    assert {"linear", "gelu", "softmax"} == set(theirs.values())
    assert all(origins[f"main/{result}"]["node"] == node for result, node in theirs.items())
    assert " loc(" not in text
    assert "tensor<?x2xf32>" in text


def test_graph_listings_are_stored_and_pending_results_are_not_lost(watch):
    from debug_agent import adapters

    source = exported(mlp(), torch.ones(3, 4))
    watch('[graph.exported]\n[probe.p]\nmatch = "x"\n[explain]\ncompilations = true')
    adapters.inspect(torch.ones(2).to("xla") * 4, "x")
    program = export_stablehlo(source)
    assert {origin["module"] for origin in program.origins.values()} == {"0", "1", "2"}
    ((name, listing),) = watch.values("SELECT name, listing FROM graphs")
    assert (name, "aten.linear" in listing) == ("exported", True)
    assert [row["mean"] for row in watch.stats()] == [4]


def test_bad_arguments():
    source = exported(mlp(), torch.ones(3, 4))
    with pytest.raises(TypeError, match=r"a Sequential; pass the result of torch\.export"):
        export_stablehlo(mlp())
    with pytest.raises(TypeError, match="options is a dict"):
        export_stablehlo(source, {})
    with pytest.raises(TypeError, match="pass a list of strings"):
        export_stablehlo(source, meta_keys="custom")
    with pytest.warns(UserWarning, match="meta key 'stack_trase'; they have .*stack_trace"):
        export_stablehlo(source, meta_keys=["stack_trase"])
    with pytest.raises(ValueError, match="cannot read"):
        read_module(b"ML\xefR\xff")


def test_an_op_without_a_lowering_raises_and_leaves_no_setting_behind():
    class Unlowered(nn.Module):
        def forward(self, x):
            return torch.lgamma(x) * 2

    with pytest.raises(RuntimeError, match="lgamma") as _holds_the_traceback:
        export_stablehlo(exported(Unlowered(), torch.ones(2)))
    assert not torch_xla._XLAC._get_xla_all_numbers_special_scalars()
    assert not any(torch_xla._XLAC._check_device_tensor_need_materialization("xla:0"))

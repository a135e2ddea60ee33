"""`DebugPass`, node origins, `[graph.*]` and `debug-agent graph`."""

import json
import re
from collections import Counter

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.infra.pass_manager import PassManager

from debug_agent.adapters.core.record import recorder
from debug_agent.adapters.torch import DebugPass
from debug_agent.adapters.torch.graphs import record
from debug_agent.adapters.torch.graphs.origins import Origin, origin_of

X = torch.ones(3, 2)


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 4)])

    def forward(self, x):
        return self.layers[0](x).relu()


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        return self.inner(x + 1) + 2


INNER_LINE = Inner.forward.__code__.co_firstlineno + 1
OUTER_LINE = Outer.forward.__code__.co_firstlineno + 1


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Outer(), (X,))


def counts(listing):
    table = listing.rpartition("\nops: ")[2].splitlines()[1:]
    return {op: int(count) for count, op in map(str.split, table)}


def under_linear(listing):
    return [
        line.strip()
        for line in re.search(r"%linear = .*\n((?: {6}.*\n)*)", listing)[1].splitlines()
    ]


def test_it_lists_each_node_and_counts_ops_and_changes_nothing(program, capsys):
    before = program.graph_module.code, [dict(node.meta) for node in program.graph.nodes]
    result = DebugPass("after export")(program)
    listing = capsys.readouterr().out
    assert (result.graph_module, result.modified) == (program, False)
    assert (program.graph_module.code, [node.meta for node in program.graph.nodes]) == before
    assert listing.startswith("after export\n")
    assert "  %add = aten.add.Tensor(%x, 1)\n" in listing
    nodes = list(program.graph.nodes)
    assert re.findall(r"^  %(\w+) = ", listing, re.M) == [node.name for node in nodes[:-1]]
    assert counts(listing) == Counter(str(n.target) for n in nodes if n.op == "call_function")
    assert ".py" not in listing
    assert "float32" not in listing


def test_sources(program):
    inner = f"test_listings.py:{INNER_LINE} in forward: return self.layers[0](x).relu()"
    outer = f"test_listings.py:{OUTER_LINE} in forward: return self.inner(x + 1) + 2"

    def shown(**options):
        return under_linear(DebugPass(show_src=True, **options).listing(program))

    assert shown() == ["in inner.layers.0 (Linear)", inner]
    assert shown(show_full_path=True)[1].startswith(f"{__file__}:{INNER_LINE} ")
    assert shown(show_all_frames=True)[1:3] == [outer, inner]
    assert shown(show_all_frames=True)[3].startswith("linear.py:")
    assert shown(show_all_frames=True, path_filter=r"test_\w+\.py$")[1:] == [outer, inner]
    assert shown(path_filter="nn/modules")[1].startswith("linear.py:")
    assert shown(path_filter="nowhere")[1:] == []


def test_specs(program):
    assert re.search(
        r"%linear = .*  # float32\[3, 4\]\n", DebugPass(show_spec=True).listing(program)
    )


def test_json_traces_and_none_at_all():
    module = fx.symbolic_trace(Outer())
    add = next(node for node in module.graph.nodes if node.name == "add")
    add.stack_trace = json.dumps([{"filename": "/m/a.py", "lineno": 9, "name": "f", "line": "b"}])
    listing = DebugPass(show_src=True, show_spec=True).listing(module)
    assert re.findall(r".*\.py.*", listing) == ["      a.py:9 in f: b"]
    assert counts(listing) == {"operator.add": 2, "Linear": 1, "Tensor.relu": 1}


def test_the_bodies_of_conditions_are_listed():
    class Choice(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])

    found = counts(DebugPass().listing(torch.export.export(Choice(), (X,))))
    assert found["aten.sin.default"] == found["aten.cos.default"] == 1


def test_in_a_pipeline_with_a_log_file(tmp_path, capsys):
    def to_sigmoid(module):
        module.graph.find_nodes(op="call_method", target="relu")[0].target = "sigmoid"
        return torch.fx.passes.infra.pass_base.PassResult(module, True)

    log = tmp_path / "passes.log"
    passes = [
        DebugPass("before", log_filename=log),
        to_sigmoid,
        DebugPass("off", enable_debug_pass=False, log_filename=log),
        DebugPass("after", log_filename=str(log)),
    ]
    assert PassManager(passes)(fx.symbolic_trace(Outer())).modified
    before, after = log.read_text().split("after\n")
    assert "relu(" in before and "sigmoid(" not in before and "off" not in before
    assert "sigmoid(" in after
    assert capsys.readouterr().out == ""


def test_bad_arguments():
    with pytest.raises(ValueError, match="path_filter is not a regular expression"):
        DebugPass(path_filter="(")
    with pytest.raises(TypeError, match="msg must be a string"):
        DebugPass(fx.symbolic_trace(Outer()))
    with pytest.raises(TypeError, match="Outer has no fx graph"):
        DebugPass()(Outer())


def test_origins_survive_decomposition(program):
    origins = {node.name: origin_of(node) for node in program.run_decompositions().graph.nodes}
    inner, outer = f"{__file__}:{INNER_LINE}", f"{__file__}:{OUTER_LINE}"
    assert origins["permute"] == Origin(
        "inner.layers.0", "Linear", inner, "linear", "aten.t.default"
    )
    assert origins["add"] == Origin("<root>", "Outer", outer, "add", "aten.add.Tensor")
    assert origins["x"].source == ""


SECTIONS = '[graph.short]\n[graph.long]\nmsg = "hello"\nshow_src = true\nshow_spec = true'


def test_an_exported_graph_is_stored_as_the_pass_lists_it(watch):
    watch(SECTIONS)
    exported = torch.export.export(Outer(), (X,))
    assert dict(watch.values("SELECT name, listing FROM graphs")) == {
        "short": DebugPass().listing(exported),
        "long": DebugPass("hello", show_src=True, show_spec=True).listing(exported),
    }


def test_a_compiled_graph_is_stored_without_our_taps_and_printed(watch):
    torch.compiler.reset()
    watch(SECTIONS + "\n[explain]\ncompilations = true", model := Outer())
    compiled = torch.compile(model, backend="eager", dynamic=False)
    compiled(X)
    compiled(X[:2])
    first, second = watch.values("SELECT graph FROM events WHERE kind = 'compilation' ORDER BY seq")

    def graph(*arguments):
        return watch.agent.cli("graph", "--run", watch.run, *arguments)

    rows = json.loads(graph("--json").stdout)
    assert [(row["graph"], row["name"]) for row in rows] == [
        (digest, name) for digest in (first, second) for name in ("short", "long")
    ]
    assert first != second
    assert sum(counts(rows[0]["listing"]).values()) == 4
    assert under_linear(rows[1]["listing"])[0] == "in inner.layers.0 (Linear)"
    printed = graph(second[:8]).stdout
    assert rows[3]["listing"] in printed and first not in printed
    assert len(graph("long", "--list").stdout.splitlines()) == 3
    assert "neither a section (long, short)" in graph("'; DROP").stderr


def test_without_a_section_nothing_is_stored_and_the_command_says_why(watch, program):
    record.record_graph(program)  # not attached
    watch("", Outer())
    record.record_graph(program)
    assert watch.rows("SELECT * FROM graphs") == []
    assert "[graph.NAME]" in watch.agent.cli("graph", "--run", watch.run).stderr


def test_a_huge_listing_keeps_its_start_and_its_counts(watch, program, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_LISTING_CHARS", 200)
    watch("[graph.g]")
    record.record_graph(program)
    (listing,), whole = watch.values("SELECT listing FROM graphs"), DebugPass().listing(program)
    assert listing.startswith(whole[:100]) and listing.endswith(whole[-100:])
    assert f"{len(whole) - 200} characters left out" in listing

"""`name`, judged by the HLO that XLA says it compiled."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch_xla
from torch import nn

from debug_agent import adapters
from tests.adapters.torch_xla.lazy_programs import counted, mlp
from tests.harness import Agent

NAME = '[probe.n]\nmatch = "**"\nactions = ["name"]'

PROGRAM = """
    import pathlib, sys, torch, torch_xla
    from torch import nn
    from debug_agent import adapters
    from debug_agent.adapters.core.session import session
    from tests.harness import wait_for

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.act, self.down = nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)

        def forward(self, x):
            x = self.up(x)  # up
            x = self.act(x)  # act
            with adapters.scope("gate"):
                x = x * x.exp()  # gate
            return self.down(x).sin()  # down

    def edit(text):
        before = session.runtime.steps.offered.hash
        pathlib.Path("draft").write_text(text + "\\n[store]\\n")
        pathlib.Path("draft").replace("probes.toml")
        wait_for(lambda: session.runtime.steps.offered.hash != before)

    model = Net().to("xla")
    adapters.attach(model, required=True)
    for match in None, '["up", "gate"]', '"act"', "[]":
        if match:
            edit(f'[probe.n]\\nmatch = {match}\\nactions = ["name"]' if match != "[]" else "#")
        for _ in range(2):
            loss = model(torch.ones(3, 4).to("xla")).sum()
            loss.backward()
            torch_xla.sync(wait=True)
            model.zero_grad()
        print(len(list(pathlib.Path("hlo").glob("*before_optimizations.txt"))))
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory, pytestconfig):
    """The ops of each graph that a run compiled, as `name` was switched from site to site."""
    agent = Agent(tmp_path_factory.mktemp("names")).start()
    try:
        dumps = agent.directory / "hlo"
        env = {"XLA_FLAGS": f"--xla_dump_to={dumps}", "PYTHONPATH": pytestconfig.rootpath}
        ran = agent.python(PROGRAM, env=env)
    finally:
        agent.close()
    source = (agent.directory / "train.py").read_text().splitlines()

    def ops(path):
        pattern = r' ([\w-]+)\(.*op_name="([^"]*)"(?: source_file="([^"]*)" source_line=(\d+))?'
        return [
            SimpleNamespace(code=code, name=name, text=source[int(line) - 1] if own else "")
            for code, name, file, line in re.findall(pattern, path.read_text())
            for own in [file.endswith("train.py")]
        ]

    return SimpleNamespace(
        counts=ran.stdout.split(),
        source=source,
        before=[ops(path) for path in sorted(dumps.glob("*before_optimizations.txt"))],
        after=[ops(path) for path in sorted(dumps.glob("*cpu_after_optimizations.txt"))],
    )


def test_each_switch_compiles_once_and_switching_off_is_free(compiled):
    assert compiled.counts == ["1", "2", "3", "3"]
    assert compiled.before[0] == []


def test_ops_carry_their_site_and_the_users_line(compiled):
    def named(graph, code):
        forward = [op for op in graph if op.code == code and "backward" not in op.name]
        return {
            (op.name.split("/")[0], op.text.split("# ")[-1]) for op in forward if "/" in op.name
        }

    for graphs in compiled.before, compiled.after:
        assert named(graphs[1], "dot") == {("up", "up")}
        assert named(graphs[1], "exponential") == {("gate", "gate")}
        assert named(graphs[1], "tanh") == named(graphs[1], "sine") == set()
        assert named(graphs[2], "tanh") == {("act", "act")}
        assert named(graphs[2], "dot") == set()


def test_backward_ops_carry_the_site_and_line_of_their_forward(compiled):
    backward = [op for op in compiled.before[1] if "backward of" in op.name]
    found = set()
    for op in backward:
        site, line = re.match(r"(\w+)/backward of train.py:(\d+)/", op.name).groups()
        assert compiled.source[int(line) - 1].endswith(f"# {site}")
        found.add((site, op.code))
    assert {("up", "dot"), ("gate", "multiply")} <= found
    assert not {("gate", "dot"), ("gate", "cosine"), ("up", "cosine")} & found


def test_naming_changes_no_value_and_adds_no_execution(watch):
    def run():
        model = mlp().to("xla")
        with counted() as counts:
            output = model(torch.ones(4).to("xla"))
            output.sum().backward()
            torch_xla.sync()
            torch_xla.sync()
        return output.tolist(), model[0].weight.grad.tolist(), counts["execution"]

    expected = run()
    watch(NAME)
    assert run() == expected
    assert watch.probe("n")["fired"] == 4
    assert not torch_xla._XLAC._get_ir_debug()


@pytest.mark.parametrize("read", [torch.Tensor.cpu, torch.Tensor.item], ids=["cpu", "item"])
def test_a_graph_that_a_read_runs_is_compiled_again_too(watch, read):
    watch("", model := nn.Linear(5, 1).to("xla"))
    compiles = []
    for config in "", NAME:
        watch.edit(config)
        adapters.step()
        with counted() as counts:
            for _ in range(2):
                read(
                    model(torch.ones(5).to("xla")).detach() * (3 if read is torch.Tensor.cpu else 1)
                )
        compiles.append((counts["execution"], counts["compilation"]))
    assert compiles == [(2, 1), (2, 1)]


def test_a_sync_or_an_error_inside_a_named_site_leaves_nothing_open(watch):
    watch(NAME)
    with adapters.scope("step"):
        x = torch.ones(2).to("xla") * 2
        torch_xla.sync()
        with pytest.raises(RuntimeError, match="Shapes are not compatible"):
            x + torch.ones(3).to("xla")
    torch_xla.sync()
    assert not torch.overrides.has_torch_function((x,))


def test_an_op_site_is_named(watch):
    watch('[probe.n]\nop = "aten.addmm"\nmatch = "2"\nactions = ["name"]', model := mlp().to("xla"))
    text = torch_xla._XLAC._get_xla_tensors_text([model(torch.ones(3, 4).to("xla"))])
    assert [
        line.count("scope=2:aten.addmm#0/") for line in text.splitlines() if "::addmm" in line
    ] == [0, 1]

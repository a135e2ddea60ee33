"""`init`, `schema` and `check --sites`."""

import json
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
import torch

from debug_agent import adapters
from debug_agent.agent import presets
from tests.harness import ROOT


@pytest.fixture
def schema(cli):
    return json.loads(cli("schema").stdout)


@pytest.mark.parametrize("names", [[], *([name] for name in presets.NAMES), presets.NAMES * 2])
def test_presets_pass_check_and_the_schema(cli, schema, names):
    cli("init", *names, "-o", "new.toml")
    assert cli.json("check", "new.toml")["rule"]
    jsonschema.validate(tomllib.loads(Path("new.toml").read_text()), schema)


def test_every_preset_is_listed(cli):
    listed = [line.split()[0] for line in cli("init", "--list").stdout.splitlines()[1:]]
    assert sorted(listed) == sorted(path.stem for path in ROOT.glob("agent/presets/*.toml"))


def test_init_replaces_a_file_only_when_told_to(cli, agent):
    before = agent.config.read_text()
    assert "--force" in cli("init", code=2).stderr
    assert "no preset 'nna'" in cli("init", "nna", "--force", code=2).stderr
    assert agent.config.read_text() == before
    cli("init", "timing", "--force")
    assert agent.config.read_text() == cli("init", "timing", "-o", "-").stdout
    assert "cannot write" in cli("init", "-o", "missing/probes.toml", code=2).stderr


def test_the_presets_do_their_jobs_in_a_real_run(cli, agent):
    cli("init", *presets.NAMES, "--force")
    script = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(6):
            model(torch.full([2], float("nan") if step == 4 else 1.0)).sum().backward()
            optimizer.step()
    """
    agent.run(sys.executable, agent.script(script))
    assert agent.values("SELECT cause, step FROM events WHERE kind = 'rule'") == [("nan", 4)]
    assert agent.values("SELECT DISTINCT step FROM spans ORDER BY 1") == [3, 4, 5]
    assert agent.values("SELECT count(DISTINCT step) FROM stats WHERE checksum IS NOT NULL") == [6]


def test_the_schema_takes_what_the_loader_takes(cli, schema):
    jsonschema.Draft7Validator.check_schema(schema)
    example = ROOT / "config.example.toml"
    jsonschema.validate(tomllib.loads(example.read_text()), schema)
    jsonschema.validate(cli.json("check", example), schema)


@pytest.mark.parametrize(
    "name",
    ["unknown_key", "unknown_section", "unknown_action", "quoted_number", "array_of_probes"],
)
def test_the_schema_refuses_common_mistakes(schema, name):
    document = tomllib.loads((ROOT / f"tests/agent/config/bad/{name}.toml").read_text())
    assert not jsonschema.Draft7Validator(schema).is_valid(document)


def test_every_key_has_a_description_and_a_default_that_can_be_written(schema):
    for section in (schema, *schema["definitions"].values()):
        for key, entry in section["properties"].items():
            assert "description" in entry, f"add {key} to agent/config/json_schema.py"
            if "default" in entry:
                jsonschema.validate(entry["default"], entry)
    assert schema["definitions"]["Store"]["properties"]["max_bytes"]["default"] == "20GiB"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
        self.head = torch.nn.Linear(2, 1)

    def forward(self, x):
        return self.head(self.blocks(x) * 2)


PROBES = """
    [probe.all]
    match = "**"
    [probe.linear]
    type = "Linear"
    exclude = "head"
    [probe.ops]
    match = "blocks.*"
    op = "{addmm,tanh}"
    [probe.lines]
    match = "<root>"
    source = "test_configs.py:1-"
"""


def test_check_matches_the_sites_that_an_adapter_does(watch, cli):
    watch(PROBES, model := Model())
    model(torch.ones(1, 2))
    adapters.step()
    counted = {probe["name"]: probe["matched"] for probe in watch.status()["probes"]}
    trials = cli.json("check", watch.agent.config, "--run", watch.run)
    assert {trial["name"]: len(trial["sites"]) for trial in trials} == counted
    assert counted == {"all": 5, "linear": 1, "ops": 2, "lines": 1}


def test_c13_check_finds_a_typo_before_the_next_run(watch, cli, agent):
    watch("", model := Model())
    model(torch.ones(1, 2))
    watch.status()
    arguments = ("check", agent.config, "--store", watch.agent.url)
    agent.write('[probe.ops]\nop = "mm"\n[rule.hang]\nwhen = "stall"')
    assert "cannot tell" in cli(*arguments).stdout
    agent.write('[probe.a]\nmatch = "blcks.0"\n[rule.b]\nwhen = "nonfinite"\ntype = "linear"')
    probe, rule = cli(*arguments, code=1).stdout.splitlines()[2:]
    assert "matched nothing; nearest: blocks.0" in probe
    assert "matched nothing; nearest: Linear" in rule
    assert "there is no store" in cli("check", agent.config, "--sites", code=2).stderr

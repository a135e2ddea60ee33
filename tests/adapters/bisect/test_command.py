"""`debug-agent bisect`, as a process."""

import sys

import pytest
import torch

from tests.adapters.bisect import faulty, planted
from tests.harness import ROOT

pytestmark = planted.pytestmark


@pytest.fixture
def saved(agent):
    torch.export.save(planted.export(planted.AFTER_SIGMOID), agent.directory / "model.pt2")
    agent.env["PYTHONPATH"] = ROOT
    return "model.pt2"


def test_a_finding_for_people_and_its_reproducer(agent, saved):
    done = agent.cli("bisect", saved, "--backend", f"{faulty.__name__}:skewed", code=1)
    site, source = planted.place_of(planted.AFTER_SIGMOID)
    lines = done.stdout.splitlines()
    assert lines[:2] == [f"first wrong op: aten.atan in {site} (Block)", f"  at {source}"]
    assert [line.split()[1] for line in lines if line.startswith(">")] == ["aten.atan"]
    assert "compile 1: the whole program" in done.stderr
    script = agent.directory / "reproducer/repro.py"
    assert f"reproducer: {script}" in lines
    assert "the backend is wrong" in agent.execute([sys.executable, script], code=1).stdout


def test_json_and_exit_codes(agent, saved):
    command = ("bisect", saved, "--backend", f"{faulty.__name__}:skewed")
    assert agent.json(*command, "--rtol", "0.1")["first"] is None
    assert not (agent.directory / "reproducer").exists()
    assert "there is no backend" in agent.cli("bisect", saved, "--backend", "x", code=2).stderr

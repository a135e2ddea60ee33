import re
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT, XLA_PYTHON


@pytest.mark.parametrize(
    ("python", "arguments", "ranks"),
    [(sys.executable, [], "01"), (XLA_PYTHON, ["--xla"], "0")],
    ids=["torch", "xla"],
)
def test_the_demo_finds_the_bug_and_looks_closer_on_each_rank(agent, python, arguments, ranks):
    environment = {"PJRT_DEVICE": "CPU"}
    printed = agent.execute([python, ROOT / "examples/demo.py", *arguments], env=environment).stdout
    fault = re.search(r"First fault: NaN at step (\d+) on rank \d, in transformer.drop ", printed)
    if not arguments:  # on torch_xla nothing is replayed
        path, line = re.search(r"Your line: (.*):(\d+)", printed).groups()
        assert "scores / scores.sum" in Path(path).read_text().splitlines()[int(line) - 1]
    shown = re.findall(r"(?m)^step (\d+), rank (\d): \d+ of 128 tokens", printed)
    assert sorted(rank for _, rank in shown) == sorted(ranks * 3)
    assert min(int(step) for step, _ in shown) > int(fault[1])


def test_without_the_pretrained_model_it_says_so(agent):
    command = [sys.executable, ROOT / "examples/finetune.py", "--steps=1", "--model=./absent"]
    printed = agent.execute(command).stdout
    assert "with random weights" in printed
    assert "step 0: loss" in printed

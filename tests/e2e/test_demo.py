import re
import sys

import pytest

from tests.harness import ROOT, XLA_PYTHON


@pytest.mark.parametrize(
    ("python", "arguments", "ranks"),
    [(sys.executable, [], "01"), (XLA_PYTHON, ["--xla"], "0")],
    ids=["torch", "xla"],
)
def test_the_demo_shows_each_ranks_results(agent, python, arguments, ranks):
    environment = {"PJRT_DEVICE": "CPU"}
    printed = agent.execute([python, ROOT / "examples/demo.py", *arguments], env=environment).stdout
    shown = re.findall(r"(?m)^ *(\d+) +(\d) +transformer\.h\.[05]\.attn +(output|grad)", printed)
    assert sorted(rank for _, rank, _ in shown) == sorted(ranks * 8)
    assert min(int(step) for step, _, _ in shown) > 2
    assert re.findall(r"(?m)^rank (\d): float32\[2, 64, 768\]", printed) == list(ranks)


def test_without_the_pretrained_model_it_says_so(agent):
    command = [sys.executable, ROOT / "examples/finetune.py", "--steps=1", "--model=./absent"]
    printed = agent.execute(command).stdout
    assert "with random weights" in printed
    assert "step 0: loss" in printed

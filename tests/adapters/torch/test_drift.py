"""With any one private API of PyTorch's removed or changed, training goes on, and we say so."""

import json
import sys
from pathlib import Path

WATCHING = """
    [probe.all]
    match = "**"
    tensors = ["input", "output", "grad", "weight"]
    [probe.ops]
    op = "addmm"
    [rule.nan]
    when = "nonfinite"
    then = "replay"
    [rule.loop]
    when = "training_loop"
    [explain]
    compilations = true
"""


def test_training_is_unchanged_and_status_says_incompatible(agent):
    command = [sys.executable, "-P", Path(__file__).with_name("drift.py")]
    printed = agent.start(WATCHING).execute(command, env={"DEBUG_AGENT_STRICT": None}).stdout
    unchanged, *trials = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    expected = unchanged["expected"]
    assert (unchanged["results"], unchanged["problems"]) == (expected, [])
    assert len(trials) > 80

    def fault(trial):
        if "raised" in trial:
            return trial["raised"]
        if trial["left"] or not trial["results"].items() <= expected.items():
            return "a hook or a patch was left, or the results changed"
        said = " ".join([trial["state"], *trial["problems"]])
        passed_on = trial["row"].endswith("new argument") and not trial["problems"]
        return None if "incompatible" in said or passed_on else f"status says: {said}"

    assert {trial["row"]: fault(trial) for trial in trials if fault(trial)} == {}

"""examples/xla_explain.py, as its docstring says to run it."""

import re
import sys

from tests.harness import ROOT

EXAMPLE = ROOT / "examples/xla_explain.py"


def test_an_edit_mid_run_finds_the_stray_item_and_statistics_match_eager(agent):
    printed = agent.run(sys.executable, EXAMPLE, "--steps", "6", "--layers", "1").stdout
    lines = EXAMPLE.read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith("# the mistake")]
    before, _, after = printed.partition("--- adding a probe")
    assert "execution" not in before
    report = f"execution: early tensor access .*\n.*\n +{re.escape(str(EXAMPLE))}:{number} in "
    assert len(re.findall(report, after)) == 1
    assert after.count("compilation: ") == 1
    assert float(re.search(r"rows are within (\S+) standard", after)[1]) < 1e-3
    assert agent.values("SELECT step, count(*) FROM stats GROUP BY 1 ORDER BY 1")[-2:] == [
        (4, 2),
        (5, 2),
    ]
    assert agent.values("SELECT count(*) FROM stats WHERE step < 3") == [0]

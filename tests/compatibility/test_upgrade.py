"""The steps of CHANGELOG.md work on the default config of the last release."""

import re
import sys
import tomllib
from pathlib import Path

from debug_agent.agent import presets
from tests.harness import ROOT

CHANGELOG = (ROOT / "CHANGELOG.md").read_text()
(RECORDED,) = Path(__file__).with_name("stores").glob("84d0635/configs/*.toml")
EARLIER_DEFAULT = RECORDED.read_text().partition("[probe.detail]")[0]


def test_the_earlier_default_stays_until_it_is_moved_away(agent):
    agent.config.write_text(EARLIER_DEFAULT)
    agent.script("")
    agent.cli("run", "--", sys.executable, "train.py")
    assert agent.config.read_text() == EARLIER_DEFAULT

    steps = re.search(r"(?s)```sh\n(mv probes.toml.*?)```", CHANGELOG)[1]
    agent.execute(
        ["sh", "-ec", steps], env={"PATH": f"{Path(sys.executable).parent}:/bin:/usr/bin"}
    )
    assert agent.config.read_text() == presets.DEFAULT
    assert (agent.directory / "probes.old.toml").read_text() == EARLIER_DEFAULT


def test_the_changelog_and_the_images_name_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"## To {version}\n" in CHANGELOG
    texts = (path.read_text() for path in ROOT.glob("deploy/**/*") if path.is_file())
    assert set(re.findall(r"ml-debug-agent:(\S+)", "\n".join(texts))) == {version}

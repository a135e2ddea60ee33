"""A wheel, and an install from git, each in a clean environment outside the checkout."""

import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.e2e.programs import ALL_OUTPUTS, PLAIN
from tests.harness import ROOT


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lend(name, directory):
    """Links an installed package and its dependencies into `directory`, to save a download."""
    package = distribution(name)
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (directory / top).exists():
            (directory / top).symlink_to(Path(sysconfig.get_path("purelib"), top))
    for requirement in map(Requirement, package.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            lend(requirement.name, directory)


@pytest.fixture
def repository(tmp_path):
    """The work tree as it is now, committed in a repository of its own."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (copy := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy)
    git = [
        "git",
        "-C",
        tmp_path / "source",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@invalid",
    ]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *arguments)
    return tmp_path / "source"


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_probes_a_plain_script(agent, repository, origin):
    home = agent.directory / "environment"
    run(sys.executable, "-m", "venv", home)
    install = [home / "bin/pip", "install", "--no-compile"]
    if origin == "wheel":
        run("make", "wheel", f"PYTHON={sys.executable}", cwd=repository)
        (wheel,) = repository.glob("dist/*manylinux*.whl")
        agent.env["PATH"] = home / "bin"  # where there is no compiler
        run(*install, "--only-binary=:all:", wheel, env=agent.environment())
    else:
        run(*install, f"git+file://{repository}")
    shutil.rmtree(repository)
    assert not re.search(r"(?m)^(jax|torch)", run(home / "bin/pip", "freeze"))
    (packages,) = home.glob("lib/*/site-packages")
    assert len(list(packages.glob("debug_agent/adapters/**/*.so"))) == 3
    assert (packages / "debug_agent/agent/ui/static/vendor/uPlot.iife.min.js").is_file()
    assert "nonfinite" in run(home / "bin/debug-agent", "init", "--output=-", cwd=home)
    lend("torch", packages)
    agent.write(ALL_OUTPUTS)
    command = [home / "bin/debug-agent", "run", "--config", agent.config, "--", home / "bin/python"]
    agent.execute([*command, agent.script(PLAIN)])
    assert agent.values("SELECT count(*) FROM stats") == [20]
    shutil.rmtree(home)

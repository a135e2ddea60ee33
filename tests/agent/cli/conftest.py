import json
import logging
import subprocess
import sys

import pytest

from debug_agent.agent.cli import main


class InProcess:
    """`debug-agent` without the cost of a new interpreter."""

    def __init__(self, capsys, monkeypatch):
        self._capsys, self._monkeypatch = capsys, monkeypatch

    def __call__(self, *arguments, code=0):
        self._capsys.readouterr()
        self._monkeypatch.setattr(sys, "argv", ["debug-agent", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = self._capsys.readouterr()
        assert ended.value.code == code, f"{out}\n{err}"
        return subprocess.CompletedProcess(arguments, code, out, err)

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)


@pytest.fixture
def cli(agent, request, capsys, monkeypatch):
    """Runs in the directory of `agent`, and sees no agent but that, or else that of `watch`."""
    seen = request.getfixturevalue("shared_agent") if "watch" in request.fixturenames else agent
    for name in ("DEBUG_AGENT_ADDRESS", "TMPDIR"):
        monkeypatch.setenv(name, seen.environment()[name])
    log = logging.getLogger("debug_agent")
    level = log.level
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")
    monkeypatch.chdir(agent.directory)
    yield InProcess(capsys, monkeypatch)
    log.setLevel(level)

"""Real agents and real training processes, for tests and benchmarks."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

from debug_agent import adapters
from debug_agent.adapters.core.session import session
from debug_agent.agent import open_store
from debug_agent.agent.cli.agents import ask
from debug_agent.agent.cli.status import describe
from debug_agent.protos.address import Address
from debug_agent.protos.runs import digest

ROOT = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("debug-agent"))
XLA_PYTHON = str(ROOT / ".venv-xla/bin/python")
PATIENCE = 180


def wait_for(condition, what="a condition", timeout=PATIENCE):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.01)
    return value


def _family(pid):
    """A process and its descendants."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Agent:
    """A directory with a config, a store and an address of its own, and `debug-agent start` on it.

    A config is given without its `[store]` section, unless it needs one of its own.
    """

    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.config = self.directory / "probes.toml"
        self.url = str(self.directory / "runs")
        self._temporary = tempfile.TemporaryDirectory(prefix="da-")  # short enough for a socket
        self.address = f"unix:{self._temporary.name}/agent.sock"
        self.env = {"TMPDIR": self._temporary.name}
        """Added to the environment of every process; None removes a variable."""
        self.process = None
        self._children = []
        self.write("")

    def environment(self, extra=None):
        merged = os.environ | {"DEBUG_AGENT_ADDRESS": self.address} | self.env | (extra or {})
        return {name: str(value) for name, value in merged.items() if value is not None}

    def write(self, config):
        """Saves the config, and returns its hash."""
        text = textwrap.dedent(config)
        text = text if "[store]" in text else f"{text}\n[store]\n"
        (draft := self.directory / "draft").write_text(text)
        draft.replace(self.config)
        return digest(text)

    def edit(self, config):
        """Saves the config, and waits until the agent has loaded it."""
        wanted = self.write(config)

        def loaded():
            status = self.status()
            assert status["config_hash"] == wanted or not status["config_error"], status
            return status["config_hash"] == wanted

        wait_for(loaded, "the agent to load the config")
        return wanted

    def start(self, config=None, **popen):
        if config is not None:
            self.write(config)
        with (self.directory / "agent.log").open("a") as log:
            command = [COMMAND, "start", "--config", self.config]
            self.process = self.spawn(command, stdout=log, stderr=log, **popen)
        wait_for(lambda: self.process.poll() is not None or self._ask(), "the agent to start")
        assert self.process.poll() is None, self.log()
        return self

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)

    def close(self):
        """Ends every process that was started here, with its children."""
        for child in self._children:
            if child.poll() is None:
                for pid in _family(
                    child.pid
                ):  # torchrun's workers have process groups of their own
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            with child:
                pass
        self._temporary.cleanup()

    def log(self):
        return (self.directory / "agent.log").read_text()

    def status(self, run=None):
        """What `debug-agent status --json` prints."""
        return describe(self._ask(), run)

    def store(self):
        if self.process is not None and self.process.poll() is None:
            self._ask(commit=True)
        return open_store(self.url)

    def rows(self, sql, *parameters, run=None):
        return self.store().query(sql, parameters, run=run).to_pylist()

    def values(self, sql, *parameters, run=None):
        """Each row as a tuple, or as a plain value if there is one column."""
        rows = [tuple(row.values()) for row in self.rows(sql, *parameters, run=run)]
        return [row[0] if len(row) == 1 else row for row in rows]

    def script(self, source, name="train.py"):
        (path := self.directory / name).write_text(textwrap.dedent(source))
        return path

    def install_adapter(self, module, target):
        """Gives the programs that run here an entry point, as another package would."""
        (metadata := self.directory / "other_adapter-1.dist-info").mkdir(exist_ok=True)
        (metadata / "METADATA").write_text("Name: other-adapter\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[debug_agent.adapters]\n{module} = {target}")

    def spawn(self, command, env=None, **popen):
        popen = {"cwd": self.directory, "text": True, "start_new_session": True} | popen
        self._children.append(subprocess.Popen(command, env=self.environment(env), **popen))
        return self._children[-1]

    def execute(self, command, code=0, env=None, **popen):
        """Runs a command to its end, and checks its exit code unless `code` is None."""
        child = self.spawn(command, env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **popen)
        try:
            out, err = child.communicate(timeout=3 * PATIENCE)
        except subprocess.TimeoutExpired as error:
            error.add_note(f"so far:\n{error.stdout!r}\n{error.stderr!r}")
            raise
        assert code in (None, child.returncode), f"exit {child.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(command, child.returncode, out, err)

    def python(self, source, *arguments, **options):
        return self.execute([sys.executable, self.script(source), *arguments], **options)

    def cli(self, *arguments, **options):
        return self.execute([COMMAND, *arguments], **options)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def run(self, *command, **options):
        """`debug-agent run`, with a private agent."""
        return self.cli("run", "--config", self.config, "--", *command, **options)

    def _ask(self, commit=False):
        return ask(Address.parse(self.address), commit=commit)


class Watch:
    """This process, attached to an agent under a run name of its own."""

    def __init__(self, agent):
        self.agent = agent
        self.run = None

    def __call__(self, config="", model=None, **arguments):
        adapters.detach()
        self.agent.edit(config)
        self.run = arguments.setdefault("run", uuid.uuid4().hex)
        adapters.attach(model, required=True, **arguments)
        return self

    def edit(self, config):
        """Returns once the plan has reached this process; it applies from the next step."""
        wanted = self.agent.edit(config)
        wait_for(lambda: session.runtime.steps.offered.hash == wanted, "the plan to arrive")
        return wanted

    def rows(self, sql, *parameters):
        assert adapters.flush(PATIENCE)
        return self.agent.rows(sql, *parameters, run=self.run)

    def values(self, sql, *parameters):
        assert adapters.flush(PATIENCE)
        return self.agent.values(sql, *parameters, run=self.run)

    def stats(self, where="true"):
        return self.rows(f"SELECT * FROM stats WHERE {where} ORDER BY seq")

    def dumps(self, where="true"):
        """Each row of `dumps`, with its tensor as `value`."""
        rows = self.rows(f"SELECT * FROM dumps WHERE {where} ORDER BY seq")
        return [row | {"value": self.agent.store().load(row)} for row in rows]

    def status(self):
        """This process, as `status` shows it."""
        assert adapters.flush(PATIENCE)

        def current():
            ranks = self.agent._ask().processes
            return any(rank.report == session.runtime.reporter.build() for rank in ranks)

        wait_for(current, "the report to arrive")
        return self.agent.status(self.run)["ranks"][-1]

    def probe(self, name):
        return next(probe for probe in self.status()["probes"] if probe["name"] == name)

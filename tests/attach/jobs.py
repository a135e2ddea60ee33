"""Jobs that are started without us, and go on until the test lets them end."""

import subprocess
import sys
import textwrap

from tests.harness import PATIENCE, wait_for

PRELUDE = """
import os, sys, time

def steps():
    number = 0
    while number != int(os.environ.get("STEPS", -1)) and not os.path.exists("stop"):
        yield number
        number += 1
        if number == 3:
            open(f"started-{os.getpid()}", "w").close()
        time.sleep(0 if "STEPS" in os.environ else 0.004)
"""


class Job:
    def __init__(self, agent, source, launcher=(sys.executable,), ranks=1, env=None):
        self.agent = agent
        self.script = agent.script(PRELUDE + textwrap.dedent(source))
        self._out, self._err = agent.directory / "out", agent.directory / "err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = agent.spawn(
                [*launcher, self.script],
                {"DEBUG_AGENT_ADDRESS": None, "OMP_NUM_THREADS": 1} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        self.pid = self.process.pid
        wait_for(lambda: len(self.ranks) == ranks or self.process.poll() is not None, "the job")
        assert self.process.poll() is None, self.errors

    @property
    def ranks(self):
        files = self.agent.directory.glob("started-*")
        return sorted(int(file.name.removeprefix("started-")) for file in files)

    @property
    def errors(self):
        return self._err.read_text()

    @property
    def lines(self):
        return self._out.read_text().splitlines()

    def attach(self, *flags, **options):
        if "--wait" not in flags:
            flags = (*flags, "--wait", str(PATIENCE))
        return self.agent.cli("attach", str(self.pid), *flags, **options)

    def signal(self, name):
        (self.agent.directory / name).touch()

    def goes_on(self):
        before = len(self.lines)
        return wait_for(lambda: len(self.lines) > before + 2, "the job to go on")

    def finish(self):
        """The lines that it has printed."""
        self.signal("stop")
        assert self.process.wait(PATIENCE) == 0, self.errors
        (self.agent.directory / "stop").unlink()
        return self.lines

    def left_alone(self, steps):
        """What it prints in so many steps if nobody attaches."""
        env = {"STEPS": steps, "OMP_NUM_THREADS": 1}
        return self.agent.execute([sys.executable, self.script], env=env).stdout.splitlines()

    def line_with(self, text):
        lines = self.script.read_text().splitlines()
        return f"{self.script}:{next(n for n, line in enumerate(lines, 1) if text in line)}"

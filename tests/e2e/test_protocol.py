"""An adapter and an agent with different protocol numbers both say so, and the job runs on."""

import sys

import pytest

from debug_agent.protos.protocol import PROTOCOL
from tests.harness import ROOT, wait_for

CONFIG = '[probe.p]\nmatch = "x"'

SPEAKING = """
import debug_agent.protos.protocol
debug_agent.protos.protocol.PROTOCOL = {}
"""
"""A 0 is not sent at all, as by a release that has no number."""

JOB = """
import numpy
from debug_agent import adapters
adapters.attach()
total = sum(adapters.inspect(numpy.arange(4), "x").sum() for _ in range(3))
adapters.flush()
print(total)
"""


def run_the_job(agent, source, **options):
    agent.install_adapter("numpy", "numpy_adapter:NumpyAdapter")
    return agent.python(source, env={"PYTHONPATH": ROOT / "examples"}, **options)


@pytest.mark.parametrize(("number", "older"), [(0, "process"), (PROTOCOL + 1, "agent")])
def test_the_agent_refuses_a_process_with_another_number(agent, number, older):
    job = run_the_job(agent.start(CONFIG), SPEAKING.format(number) + JOB)
    reason = (
        f"the process speaks protocol {number} and the agent protocol {PROTOCOL}; "
        f"upgrade the {older}'s debug-agent"
    )
    assert job.stdout == "18\n"
    assert job.stderr.count(reason) == agent.log().count(reason) == 1
    assert "no agent answers" not in job.stderr
    assert reason in agent.cli("status").stdout
    assert agent.store().runs() == []


def test_a_refusal_does_not_keep_out_the_next_process(agent):
    run_the_job(agent.start(CONFIG), SPEAKING.format(0) + JOB)
    assert run_the_job(agent, JOB).stderr == ""
    assert agent.values("SELECT max FROM stats") == [3, 3, 3]


def test_a_required_attach_fails(agent):
    source = SPEAKING.format(0) + JOB.replace("attach()", "attach(required=True)")
    failed = run_the_job(agent.start(CONFIG), source, code=1)
    assert "AttachError" in failed.stderr and "speaks protocol 0" in failed.stderr


AGENT_WITHOUT_A_NUMBER = """
from debug_agent.agent.cli import main
from debug_agent.agent.daemon import service

class Anything(int):
    def __ne__(self, other):
        return False

service.PROTOCOL = Anything(0)
main()
"""
"""Like an agent from before the number: it accepts every Hello, and sends no number itself."""


def test_a_process_leaves_an_agent_that_sends_no_number(agent):
    agent.write(CONFIG)
    script = agent.script(AGENT_WITHOUT_A_NUMBER, "old_agent.py")
    agent.process = agent.spawn([sys.executable, script, "start", "--config", agent.config])
    wait_for(agent._ask, "the agent to start")
    job = run_the_job(agent, JOB)
    assert job.stdout == "18\n"
    assert job.stderr.count("the agent protocol 0; upgrade the agent's debug-agent") == 1
    assert agent.values("SELECT count(*) FROM stats") == [0]

import json
import os
import pty
import subprocess

from debug_agent.protos import wire_pb2 as wire
from tests.agent.client import Rank
from tests.harness import COMMAND, wait_for


def test_rules_and_a_missed_step_are_shown(shared_agent):
    with Rank(shared_agent, 1, 2, "late") as rank:
        rank.send(
            report=wire.Report(
                identity=wire.Identity(run="late", rank=1),
                plan="abc",
                plan_step=9,
                missed_step=7,
                rules=[wire.ProbeReport(name="blowup", matched=5, fired=2)],
            )
        )
        wait_for(lambda: shared_agent.status("late")["ranks"][0]["missed_step"] == 7)
        here = " ".join(shared_agent.cli("status", "--run", "late").stdout.split())
        everywhere = shared_agent.cli("status", "--all", "--run", "late").stdout
    assert "rule matched fired dropped note blowup 5 2 0" in here
    assert "missed step 7, which config abc was meant for" in here
    assert "rank 1: missed step 7" in everywhere
    assert "came too late for step 7" in shared_agent.log()


def test_watch_follows_changes_and_outlives_the_agent(agent):
    agent.start()
    screen, terminal = pty.openpty()
    agent.spawn([COMMAND, "status", "--watch"], {"TERM": "xterm"}, stdout=terminal)
    piped = agent.spawn([COMMAND, "status", "--watch", "--json"], stdout=subprocess.PIPE).stdout
    drawn = bytearray()

    def draws(text):
        while text.encode() not in drawn:
            drawn.extend(os.read(screen, 4096))

    draws(json.loads(piped.readline())["config_hash"])
    edit = agent.edit("[probe.p]\nmatch = '**'")
    assert json.loads(piped.readline())["config_hash"] == edit
    draws(edit)
    agent.stop()
    draws("no agent is running")
    assert drawn.count(b"\x1b[H\x1b[J") >= 3
    os.close(screen)
    os.close(terminal)

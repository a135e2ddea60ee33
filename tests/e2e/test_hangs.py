"""Two real ranks that hang, under a stall rule or until a collective times out."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from debug_agent.agent.analysis.why import why
from tests.harness import ROOT, Agent, wait_for

# Importing PyTorch is most of the cost, so one process forks a pair of ranks for each case.
RANKS = """
    import datetime, multiprocessing, threading, time, torch
    from torch import distributed, nn
    from debug_agent import adapters

    def load():
        threading.Event().wait()  # the loader's line

    def train(how, rank):
        timeout = datetime.timedelta(seconds=600)
        distributed.init_process_group("gloo", f"file://{__file__}.{how}", timeout, 2, rank)
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 1)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        adapters.attach(run=how)
        threading.Thread(target=load, name="loader", daemon=True).start()
        for step in range(4 if (how, rank) == ("uneven", 1) else 3):
            if (how, rank, step) == ("late", 1, 2):
                time.sleep(600)  # the late line
            model(torch.ones(2)).sum().backward()  # the backward line
            optimizer.step()
        if how == "timeout":
            distributed.barrier()
            distributed.group.WORLD.set_timeout(datetime.timedelta(seconds=3))
            if rank == 0:
                distributed.all_reduce(torch.ones(5))  # the logging line
        distributed.barrier()  # the barrier's line

    torch.set_num_threads(1)
    torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1).step()
    for how in ("healthy", "timeout", "uneven", "late"):
        for rank in (0, 1):
            multiprocessing.get_context("fork").Process(target=train, args=(how, rank)).start()
"""

HOLDS_THE_GIL = """
    import ctypes, numpy
    from debug_agent import adapters
    adapters.attach()
    adapters.inspect(numpy.ones(1), "x")
    adapters.flush()
    ctypes.PyDLL(None).pause()
"""


def line_with(agent, text):
    lines = (path := agent.directory / "train.py").read_text().splitlines()
    return f"{path}:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def polled(agent, sql):
    time.sleep(0.5)  # queries in a tight loop would take a core from the ranks
    return agent.values(sql)


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    agent = Agent(tmp_path_factory.mktemp("hangs"))
    try:
        agent.start(
            '[rule.r]\nwhen = "stall"\nafter = "4s"\nruns = ["uneven", "late"]\nsteps = "2-"'
        )
        command = [sys.executable, agent.script(RANKS)]
        agent.spawn(command, {"GLOO_SOCKET_IFNAME": "lo"}, stderr=subprocess.DEVNULL)
        settled = """
            SELECT run, rank FROM events WHERE kind = 'rule'
            UNION SELECT run, rank FROM processes WHERE event IN ('finished', 'crashed')
        """
        wait_for(lambda: len(polled(agent, settled)) == 8, "every rank to stall or end")
        yield agent
    finally:
        agent.close()


def places(fault):
    return [(p["ranks"], p["collective"], p["user_source"]) for p in fault["places"]]


def test_ranks_that_agree_have_no_fault(hung):
    found = why(hung.store(), "healthy")
    assert (found.fault, found.ended.state) == (None, "finished")


def test_uneven_data_shows_as_collectives_that_do_not_match(hung):
    fault = why(hung.store(), "uneven").fault
    assert (fault["kind"], fault["site"], fault["sure"]) == ("stall", None, True)
    assert fault["cause"].endswith(
        "rank 0 called barrier, while rank 1 called all_reduce of Float[3]."
    )
    assert places(fault) == [
        ([0], "barrier", line_with(hung, "the barrier's line")),
        ([1], "all_reduce of Float[3]", line_with(hung, "the backward line")),
    ]


def test_the_late_rank_is_named_with_every_threads_stack(hung):
    found = why(hung.store(), "late")
    fault = found.fault
    assert [fault[key] for key in ("rank", "step", "op", "waiting")] == [1, 2, "all_reduce", [0]]
    assert found.lines()[1] == f"Your line: {line_with(hung, 'the late line')}"
    assert f"{line_with(hung, 'the loader')} in load" in fault["threads"]["loader"]


def test_a_collectives_time_out_gets_the_same_answer_with_no_rule(hung):
    found = why(hung.store(), "timeout")
    assert [fault["kind"] for fault in (found.fault, *found.later_faults)] == ["stall", "crash"]
    assert places(found.fault) == [
        ([0], "all_reduce of Float[5]", line_with(hung, "the logging line")),
        ([1], "barrier", line_with(hung, "the barrier's line")),
    ]


def test_the_agent_reports_a_rank_that_holds_the_gil(agent):
    agent.install_adapter("numpy", "numpy_adapter:NumpyAdapter")
    agent.start('[rule.r]\nwhen = "stall"\nafter = "5s"', env={"PATH": Path(sys.executable).parent})
    agent.spawn([sys.executable, agent.script(HOLDS_THE_GIL)], {"PYTHONPATH": ROOT / "examples"})
    (details,) = wait_for(lambda: polled(agent, "SELECT details FROM events WHERE kind = 'rule'"))
    assert json.loads(details)["silent"]
    fault = why(agent.store()).fault
    assert (fault["kind"], fault["user_source"]) == ("stall", line_with(agent, "PyDLL"))

"""Under SPMD, two hosts run the same graphs, whatever is on or has fired on only one of them."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.harness import PATIENCE, Agent, wait_for
from tests.reference import assert_statistics

FIRST = """
    [cluster]
    margin = "10ms"
    [rule.bad]
    when = "nonfinite"
    match = ["level", "0"]
    then = ["dump", "enable"]
    enable = "woken"
    cooldown = 1
    limit = 2
    hold_bytes = 300
    [rule.unheld]
    when = "nonfinite"
    match = "big"
    then = ["dump"]
    hold_bytes = 300
    [probe.woken]
    match = "2"
    enabled = false
    actions = ["dump"]
    limit = 1
    [probe.first_host]
    match = "1"
    ranks = "0"
    actions = ["checksum", "name"]
    tensors = ["output", "grad"]
    [probe.both]
    match = "1"
    [probe.capped]
    match = "0"
    tensors = ["weight"]
    actions = ["dump"]
    max_bytes = 300
    ranks = "1"
"""
SECOND = f"""{FIRST}
    [probe.second_host]
    match = "level"
    ranks = "1"
    actions = ["stats", "dump"]
    limit = 1
    [queue]
    tensors = 1
"""

PROGRAM = """
    import os, sys, time, numpy as np, torch, torch_xla
    from torch import nn
    from torch_xla import runtime
    from torch_xla.distributed import spmd
    from debug_agent import adapters
    from debug_agent.adapters.core.session import session
    from debug_agent.adapters.torch_xla import compat

    rank = int(os.environ["RANK"])
    runtime.use_spmd()
    mesh = spmd.Mesh(np.arange(2), (2,), ("a",))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to("xla")
    spmd.mark_sharding(model[0].weight, mesh, ("a", None))
    adapters.attach(model, run="job", required=True)
    for step in range(8):
        level = torch.tensor([1.0, -1.0 if rank == 1 and step in (1, 2, 3) else 4.0])
        adapters.inspect(level.to("xla").sqrt(), "level")
        adapters.inspect(level.to("xla").sqrt().repeat(100), "big")
        model(torch.ones(2, 4).to("xla")).sum().backward()
        torch_xla.sync(wait=True)
        model.zero_grad()
        adapters.flush(180)
        counters = [compat.counter(name) for name in ("UncachedCompile", "CachedCompile")]
        print(counters, flush=True)
        if step == 4:
            wanted = input()
            while session.runtime.steps.offered.hash != wanted:
                time.sleep(0.01)
            print(session.runtime.steps.offered.from_step, flush=True)
        # Both hosts go on to the step that the agent has chosen for the edit.
        adapters.step(int(input()) if step == 4 else None)
        adapters.flush(180)
    print(session.runtime.frameworks.describe()["torch_xla"])
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    agent = Agent(tmp_path_factory.mktemp("lockstep")).start(FIRST)
    try:
        yield run_hosts(agent)
    finally:
        agent.close()


def run_hosts(agent):
    script, hosts = agent.script(PROGRAM), []
    for rank in range(2):
        env = {"RANK": rank, "WORLD_SIZE": 2, "CPU_NUM_DEVICES": 2}
        env |= {"XLA_SAVE_TENSORS_FILE": f"graphs{rank}", "XLA_SAVE_TENSORS_FMT": "hlo"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        hosts.append(agent.spawn([sys.executable, script], env, **pipes))

    def tell(line):
        for host in hosts:
            print(line, file=host.stdin, flush=True)

    agent.counters = [[json.loads(host.stdout.readline()) for _ in range(5)] for host in hosts]
    wait_for(lambda: [r["step"] for r in agent.status("job")["ranks"]] == [4, 4], "step 4")
    tell(agent.edit(SECOND))
    agent.edited_at = max(int(host.stdout.readline()) for host in hosts)
    tell(agent.edited_at)
    for counters, host in zip(agent.counters, hosts, strict=True):
        counters += [json.loads(host.stdout.readline()) for _ in range(3)]
        agent.remarks = host.stdout.read()
        assert host.wait(PATIENCE) == 0
    return agent


def graphs(job, rank):
    """The HLO of each graph that the host has run, as torch_xla saved it."""
    (saved,) = job.directory.glob(f"graphs{rank}*")
    return re.findall(r"^HloModule .*?^ENTRY .*?^}$", saved.read_text(), re.MULTILINE | re.DOTALL)


def test_both_hosts_run_the_same_programs_through_edits_and_firings(job):
    first, second = graphs(job, 0), graphs(job, 1)
    assert first == second
    assert len(first) == 8
    assert job.counters[0] == job.counters[1]
    compiled = [count for count, _ in job.counters[0]]
    assert compiled[1:] == [compiled[1]] * 4 + [compiled[1] + 1] * 3, "only the edit compiles"
    assert "every host computes" in job.remarks


def test_each_host_stores_only_what_is_asked_of_it(job):
    rows = job.rows("FROM stats WHERE site = '1' AND step = 0")
    kept = {(row["rank"], row["tensor"], row["checksum"] is not None) for row in rows}
    assert kept == {(0, "output", True), (0, "grad", True), (1, "output", False)}
    (row,) = job.rows("FROM stats WHERE site = 'level' AND step >= ?", job.edited_at)
    assert (row["rank"], row["step"]) == (1, job.edited_at)
    assert_statistics(row, np.float32([1, 2]))
    weights = job.rows("FROM dumps WHERE tensor = 'weight'")
    assert {(dump["rank"], dump["step"]) for dump in weights} == {(1, 0), (1, 1)}
    assert job.rows("FROM dumps WHERE step >= ?", job.edited_at) == [], "the queue is full"


def test_rules_fire_dump_and_enable_on_their_own_host(job):
    fired = "SELECT rank, step FROM events WHERE kind = 'rule' AND cause = ? ORDER BY step"
    assert job.values(fired, "bad") == [(1, 1), (1, 3)]
    for step in 1, 3:
        (dump,) = job.rows("FROM dumps WHERE rule = 'bad' AND step = ?", step)
        np.testing.assert_array_equal(job.store().load(dump), [1, np.nan])
    assert job.values("SELECT min(step) FROM dumps WHERE site = '2' AND rank = 1")[0] in (2, 3)
    details = job.values("SELECT details FROM events WHERE kind = 'rule' AND cause = 'unheld'")
    assert [json.loads(text)["dump"] for text in details] == ["none"]
    assert job.rows("FROM dumps WHERE site = 'big'") == []

import json
import sys
import uuid
from contextlib import ExitStack

import numpy as np
import pytest

from debug_agent.adapters.core.model.slots import Shard
from tests.agent.client import Rank, fingerprint_row
from tests.harness import free_port, wait_for

RULE = '[rule.drift]\nwhen = "rank_drift"\n'
FIRINGS = "SELECT step, site, details FROM events WHERE kind = 'rule' ORDER BY attempt, step"
BASE = np.linspace(1, 2, 8, dtype=np.float32)

UNSYNCHRONISED = """
    import os, torch, torch.distributed as dist
    from debug_agent import adapters
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    net[0].requires_grad_(False)
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    adapters.attach(model, run="a6", required=True)
    torch.manual_seed(dist.get_rank())
    for step in range(8):
        (model if step < 3 else model.module)(torch.randn(16, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    adapters.flush(120)
    dist.barrier()
    dist.destroy_process_group()
"""


def test_a6_gradients_that_are_never_averaged(nodes):
    """A rank on each node. Step 3 is the first to skip DDP, so step 4 starts with other weights."""
    nodes.start(RULE)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    env["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [
        agent.spawn([sys.executable, agent.script(UNSYNCHRONISED)], env | {"RANK": number})
        for number, agent in enumerate(nodes)
    ]
    assert [process.wait() for process in ranks] == [0, 0]
    ((step, site, details),) = wait_for(lambda: nodes.values(FIRINGS), "the rule to fire")
    details = json.loads(details)
    assert (step, site, details["path"], details["ranks"]) == (4, "1", "weight", [0, 1])
    assert details["difference"] > 0
    fault = nodes[0].json("why", code=1)["fault"]
    assert (fault["kind"], fault["step"], fault["site"]) == ("rank_drift", 4, "1")


@pytest.fixture
def play(shared_agent):
    """Has each rank send all its steps before the next starts, and returns what has fired."""

    def play(keys, value, size=4, steps=6, shard=lambda rank: None, run=None):
        shared_agent.edit(RULE + keys)
        run = run or uuid.uuid4().hex
        with ExitStack() as stack:
            play.ranks = [
                stack.enter_context(Rank(shared_agent, n, size, run)) for n in range(size)
            ]
            for number, rank in enumerate(play.ranks):
                for step in range(steps):
                    values = {site: value(number, step, site) for site in "abc"}
                    place = shard(number)
                    rank.batch(
                        [fingerprint_row(step, v, s, shard=place) for s, v in values.items()]
                    )
                rank.commit()
            if "dump" in keys:
                play.firings = [rank.firings() for rank in play.ranks]
        found = shared_agent.values(FIRINGS, run=run)
        play.details = [json.loads(details) for *_, details in found]
        return [(s, site, d["ranks"]) for (s, site, _), d in zip(found, play.details, strict=True)]

    return play


def test_the_first_step_and_parameter_are_named_though_the_last_rank_is_late(play):
    def value(rank, step, site):
        return BASE * (1 + (rank == 1 and step >= 3) + (rank == 3 and step >= 2 and site != "a"))

    assert play('then = ["dump"]', value) == [(2, "b", [3])]
    assert play.details[0] == {
        "when": "rank_drift",
        "kind": "rank_drift",
        "tensor": "weight",
        "path": "weight",
        "ranks": [3],
        "compared": 4,
        "difference": pytest.approx(0.5),
    }
    assert [(own[0].step, own[0].site) for own in play.firings] == [(2, "b")] * 4


def test_checksums_see_what_statistics_cannot(play):
    assert play("", lambda rank, *_: BASE[:: -1 if rank else 1].copy(), size=2) == [
        (0, "a", [0, 1])
    ]


def test_tolerance(play):
    def value(rank, step, site):
        return BASE * np.float32(1 + (rank == 2) * 1e-3 * step)

    assert play("tolerance = 2.5e-3", value) == [(3, "a", [2])]
    assert play("tolerance = 0.1", value) == []
    assert play("tolerance = 0.1", lambda rank, *_: BASE * (np.nan if rank == 1 else 1))
    assert play.details[0]["difference"] == "Infinity"


def test_only_ranks_of_one_group_or_one_shard_are_compared(play):
    def value(rank, step, site):
        return BASE + rank // 2 + (rank == 3 and step == 4)

    def shard(rank):
        return Shard(f"cuda:{rank}", (8 * (rank // 2),), (16,), rank % 2)

    assert play('groups = ["0-1", "2-3"]', value) == [(4, "a", [2, 3])]
    assert play("", value, shard=shard) == [(4, "a", [2, 3])]


def test_cooldown_and_limit_hold_within_an_attempt(play):
    for attempts in (1, 2):
        found = play("cooldown = 2\nlimit = 3", lambda r, *_: BASE + r, 2, 12, run="restarting")
        assert [step for step, *_ in found] == [0, 3, 6] * attempts


def test_steps_of_different_attempts_are_not_compared(shared_agent, play):
    shared_agent.edit(RULE)
    with Rank(shared_agent, 0, 2, "crashed"), Rank(shared_agent, 1, 2, "crashed") as ahead:
        ahead.batch([fingerprint_row(2, BASE + 1, "a")])
        ahead.commit()
    assert play("", lambda *_: BASE, size=2, run="crashed") == []


def test_memory_is_bounded_when_a_rank_sends_nothing(shared_agent):
    shared_agent.edit(RULE + '[cluster]\nwait = "1h"')
    rows = [fingerprint_row(0, BASE, f"layer{number}") for number in range(4000)]
    with Rank(shared_agent, 0, 2, "lonely") as rank:
        for step in range(110):
            rows[0][1].step = step
            rank.batch([(row[0], rows[0][1], *row[2:]) for row in rows])
        rank.commit()
    assert any("'lonely': rank_drift judged" in p for p in shared_agent.status()["problems"])


def drift_of(agent, values_by_rank, shard=lambda number: None):
    """Each rank sends its values under one name, in each of two steps."""
    agent.edit(RULE)
    run, size = uuid.uuid4().hex, len(values_by_rank)
    with ExitStack() as stack:
        ranks = [stack.enter_context(Rank(agent, n, size, run)) for n in range(size)]
        for rank, values in zip(ranks, values_by_rank, strict=True):
            rows = [
                fingerprint_row(step, value, "a", shard=shard(number))
                for step in range(2)
                for number, value in enumerate(values)
            ]
            rank.batch(rows)
            rank.commit()
    return agent.values("SELECT message FROM events WHERE kind = 'rule'", run=run)


def test_two_models_with_one_name_are_not_replicas(shared_agent):
    two = [BASE, BASE + 1]
    assert drift_of(shared_agent, [two]) == []
    assert drift_of(shared_agent, [two, two]) == []
    (message,) = drift_of(shared_agent, [two, two, [BASE, BASE + 2]])
    assert "differs on rank 2" in message


def test_replicas_on_the_devices_of_one_process_are_compared(shared_agent):
    def shard(number):
        return Shard(f"cpu:{number}", (0,), BASE.shape, number)

    (message,) = drift_of(shared_agent, [[BASE, BASE + 1]], shard)
    assert "differs between the devices of rank 0" in message

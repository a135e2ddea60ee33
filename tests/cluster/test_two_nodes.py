"""Two agents, with two torchrun ranks each, write to SeaweedFS."""

import random
import signal
import subprocess
import sys
import time
from contextlib import closing

import numpy as np

from debug_agent.agent.store.schemas import SCHEMAS
from tests.cluster.job import Job
from tests.cluster.nodes import full_disk, recovered, store_error
from tests.cluster.seaweed import SECRET
from tests.harness import wait_for

# The margin is for a machine on which eight processes share a core or two with other tests.
WATCHFUL = """
    [cluster]
    margin = "3s"
    [probe.later]
    match = "2"
    enabled = false
    [rule.blowup]
    when = "nonfinite"
    then = ["log", "dump", "enable"]
    enable = "later"
    limit = 1
"""


def test_an_edit_starts_at_one_step_and_a_nan_on_rank_3_is_traced(on_s3, seaweed):
    with closing(Job(on_s3.start(WATCHFUL))) as job:
        job.advance(10)
        edit = on_s3.write(WATCHFUL + '[probe.first]\nmatch = "0"')
        ranks = job.wait(lambda ranks: all(rank["plan"] == edit for rank in ranks), "the edit")
        (switched,) = {rank["plan_step"] for rank in ranks}
        assert [rank["missed_step"] for rank in ranks] == [None] * 4
        job.advance(6)  # or the rule's lookback would reach before the edit
        (job.signs / "break").touch()
        job.wait(lambda ranks: all(r["probes"][0]["fired"] for r in ranks), "the rule's probe")
        everywhere = on_s3[0].json("status", "--all")["nodes"]
        assert [(node["host"], node["alive"]) for node in everywhere] == [
            ("node0", True),
            ("node1", True),
        ]
        job.finish()

    firsts = "SELECT min(step) FROM stats WHERE site = ? AND step > ? GROUP BY rank"
    applied = "SELECT step FROM events WHERE kind = 'config' AND config = ?"
    broken = int((job.signs / "broken-at").read_text())
    assert on_s3.values(applied, edit) == [switched] * 4
    assert on_s3.values(firsts, "0", -1) == [switched] * 4
    enabled = on_s3.values(firsts, "2", broken + 1)
    assert len(enabled) == 4
    assert len(set(enabled)) == 1

    fault = on_s3[0].json("why", "--run", "job", code=1)["fault"]
    found = {key: fault[key] for key in ("kind", "rank", "site", "phase", "step")}
    assert found == {"kind": "nan", "rank": 3, "site": "1", "phase": "forward", "step": broken}
    store = on_s3.store()
    dumps = "FROM dumps WHERE rank = 3 AND site = '1' AND step = ? AND tensor = ?"
    output, given = (store.load(store.query(dumps, [broken, t])) for t in ("output", "input"))
    assert output.shape == given.shape == (16, 8)
    assert np.isnan(output).all()
    assert np.isfinite(given).all()

    for agent in on_s3:
        assert agent.stop() == 0
        assert SECRET not in agent.log()
    for key in seaweed.keys(on_s3.url.rpartition("/")[2]):
        assert SECRET.encode() not in seaweed.get(key)


BYSTANDER = """
    import itertools, time
    from debug_agent import adapters
    adapters.attach(run="bystander", required=True)
    for step in itertools.count():
        adapters.note(number=step)
        adapters.step()
        time.sleep(0.01)
"""


def probing(number):
    return f"""
        # edit {number}
        [queue]
        rows = "128KiB"
        [probe.all]
        match = "**"
        tensors = {["output", "grad"][: 1 + number % 2]}
        [probe.copies]
        match = "0"
        actions = ["dump"]
        every = 25
    """


def kill_an_agent(nodes, job, gate, chance):
    (agent := chance.choice(nodes.agents)).stop(signal.SIGKILL)
    agent.start()


def kill_a_rank(nodes, job, gate, chance):
    agent = chance.choice(nodes.agents)
    victim = agent.spawn([sys.executable, agent.script(BYSTANDER, "by.py")], stderr=subprocess.PIPE)
    wait_for(lambda: any(r["step"] > 100 for r in agent.status("bystander")["ranks"]), "its steps")
    victim.kill()


def cut_the_store(nodes, job, gate, chance):
    gate.shut()
    for agent in nodes:
        store_error(agent, "in the spool")
    kill_an_agent(nodes, job, gate, chance)
    job.advance(10)
    gate.open()


def fill_a_disk(nodes, job, gate, chance):
    with full_disk(agent := chance.choice(nodes.agents)):
        store_error(agent, "File too large")
        before = sum(rank["dropped"] for rank in job.wait(lambda _: True, "all ranks"))
        job.wait(lambda ranks: sum(r["dropped"] for r in ranks) > before, "a queue to overflow")


def edit_quickly(nodes, job, gate, chance):
    bad = ["", "[probe.all", "[probe.p]\nmach = '**'", "[store]\nurl = 'elsewhere'"]
    for number in range(1, 100):
        if chance.random() < 0.3:
            nodes.config.write_text(chance.choice(bad))
        else:
            nodes.write(probing(number))
        time.sleep(chance.choice([0, 0.02, 0.15]))  # some are too quick for an agent to see
    last = nodes.write(probing(100))
    job.wait(lambda ranks: all(rank["plan"] == last for rank in ranks), "the last edit")


def test_faults_change_no_loss_and_each_record_is_stored_once_or_counted(on_s3, gate):
    chance = random.Random(6)
    faults = [kill_an_agent, kill_a_rank, cut_the_store, fill_a_disk, edit_quickly]
    with closing(Job(on_s3.start(probing(0)))) as job:
        for fault in chance.sample(faults, len(faults)):
            job.advance(chance.randrange(3, 12))
            fault(on_s3, job, gate, chance)
            for agent in on_s3:
                recovered(agent)
        results = job.finish("and replay")

    store = on_s3.store()
    sent = SCHEMAS.keys() - {"processes", "probes"}  # those two are the agent's own rows
    kinds = {table: "kind, count" if table == "events" else "'', 1" for table in sent}
    everything = " UNION ALL ".join(
        f"SELECT '{table}', rank, seq, {columns} FROM {table}" for table, columns in kinds.items()
    )
    sql = f"""
        SELECT count(*) FILTER (kind != 'dropped') AS stored,
            count(*) - count(DISTINCT (name, seq)) AS repeated,
            coalesce(sum(n) FILTER (kind = 'dropped'), 0) AS dropped
        FROM ({everything}) AS found(name, rank, seq, kind, n) GROUP BY rank ORDER BY rank
    """
    counts = store.query(sql, run="job").to_pylist()
    for result, count in zip(results, counts, strict=True):
        assert result["losses"] == result["unprobed"]
        assert result["flushed"]
        assert count["repeated"] == 0
        assert count["stored"] + count["dropped"] == result["records"]
        assert count["dropped"] >= result["dropped"]  # the agent drops dumps on a full disk
    assert any(result["dropped"] for result in results)
    dumps = store.query("FROM dumps ORDER BY file", run="job").to_pylist()
    tensors = store.files.sizes(dumps[0]["file"].rpartition("/")[0])
    assert sorted(tensors) == [row["file"].rpartition("/")[2] for row in dumps]
    assert len(set(tensors.values())) == 1
    for row in chance.sample(dumps, 4):
        assert store.load(row).shape == (16, 8)
    noted = on_s3.values("SELECT number FROM notes ORDER BY 1", run="bystander")
    assert noted
    assert noted == list(range(len(noted)))

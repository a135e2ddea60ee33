import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from debug_agent.agent import open_store
from tests.agent.client import Client, stats_row
from tests.cluster.nodes import full_disk, recovered, store_error
from tests.e2e.programs import ALL_OUTPUTS, Trainer
from tests.harness import free_port, wait_for

ONES = np.ones(3, np.float32)
COMMITS = 60


@pytest.mark.parametrize("place", ["nodes", "on_s3"])
def test_c8_agents_write_and_compact_while_a_reader_queries(request, place, caplog):
    nodes = request.getfixturevalue(place).start(store='keep_replaced = "1s"')

    def write(rank):
        with Client(nodes[rank], rank=rank) as client:
            for step in range(COMMITS):
                client.batch([stats_row(step, ONES, site) for site in "abc"])
                client.commit()

    store, followed, seen = open_store(nodes.url), [], set()
    sql = "SELECT rank, count(*) AS n, count(DISTINCT step) AS steps, max(step) AS last FROM stats"

    def look():
        for row in store.query(f"{sql} GROUP BY rank").to_pylist():
            assert (row["n"], row["steps"]) == (3 * (row["last"] + 1), row["last"] + 1)
        news = store.newer_than(seen, "run").query("SELECT rank, step, site FROM stats")
        followed.extend(tuple(row.values()) for row in news.to_pylist())

    def compacted():
        look()
        (run,) = store.files.names("runs")
        return len(store.files.names(f"runs/{run}/stats")) <= 2 * 18

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, rank) for rank in (0, 1)]
        while not all(writer.done() for writer in writers):
            look()
    assert [writer.result() for writer in writers] == [None, None]
    wait_for(compacted, "the small files to go")
    assert sorted(followed) == [(r, s, x) for r in (0, 1) for s in range(COMMITS) for x in "abc"]
    assert "damaged" not in caplog.text


def test_c11_on_a_full_disk_training_goes_on_and_writing_resumes(agent):
    trainer = Trainer(agent.start(ALL_OUTPUTS))
    with full_disk(agent):
        trainer.do("train(5)")
        store_error(agent, "the spool takes no more")
        trainer.do("train(5)")
        assert "cannot write the store" in agent.cli("status").stdout
    recovered(agent)
    trainer.finish()
    assert agent.values("SELECT count(*) FROM stats GROUP BY step") == [4] * 10


def test_a_rank_that_comes_back_on_another_node_is_a_new_attempt(nodes):
    nodes.start()
    for number in (0, 1, 0):
        with Client(nodes[number], rank=5) as client:
            client.batch([stats_row(number, ONES)])
            client.commit()
    assert nodes.values("SELECT attempt, step FROM stats ORDER BY 1") == [(0, 0), (1, 1), (2, 0)]


def test_an_elastic_restart_is_a_new_attempt_of_the_same_run(agent):
    script = agent.start().script(
        """
        import os, sys
        from debug_agent import adapters
        adapters.attach(required=True)
        adapters.note(restarts=int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        adapters.flush(120)
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
        """
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    agent.execute([*launch, script])
    assert len(agent.store().runs()) == 1
    assert agent.values("SELECT attempt, number FROM notes ORDER BY 1") == [(0, 0), (1, 1)]

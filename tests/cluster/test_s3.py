import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import s3fs

from debug_agent.agent import open_store
from debug_agent.agent.cli.gc import gc
from debug_agent.agent.errors import StoreError
from debug_agent.agent.store import layout
from debug_agent.agent.store.files import Files, Unreachable
from debug_agent.protos.runs import digest
from tests.agent.client import Client, stats_row
from tests.cluster.nodes import recovered, store_error
from tests.cluster.seaweed import BUCKET, SECRET, environment
from tests.harness import wait_for

ONES = np.ones(3, np.float32)


def send(client, steps):
    for step in steps:
        client.batch([stats_row(step, ONES)])
        client.dump(step, ONES * step)


def assert_stored_once(agent, steps):
    for table in ("stats", "dumps"):
        assert agent.values(f"SELECT step FROM {table} ORDER BY 1") == list(range(steps))
    store = agent.store()
    for row in store.query("FROM dumps").to_pylist():
        assert store.load(row).tolist() == [row["step"]] * 3


def start_one(nodes, store=""):
    nodes.write(store=store)
    return nodes[0].start()


def test_c11_an_outage_is_spooled_even_across_a_restart(on_s3, gate):
    with Client(agent := start_one(on_s3)) as client:
        send(client, range(2))
        client.commit()
        gate.shut()
        send(client, range(2, 4))
        client.commit()  # acknowledged, so the process lets go of them
    assert "cannot write the store" in store_error(agent, "bytes wait in the spool")
    assert "wait in the spool" in agent.cli("status").stdout
    agent.stop(signal.SIGKILL)
    with Client(agent.start(), stream=client.stream) as again:
        again.sequence = client.sequence - 2  # as if the last acknowledgement had been lost
        send(again, range(3, 5))
        again.commit()
    gate.open()
    recovered(agent)
    assert_stored_once(agent, 5)
    assert agent.stop() == 0
    assert list(Path(agent.env["TMPDIR"]).iterdir()) == []


def test_c11_a_store_that_hangs(on_s3, seaweed):
    with Client(agent := start_one(on_s3)) as client:
        send(client, range(1))
        client.commit()
        seaweed.process.send_signal(signal.SIGSTOP)
        try:
            send(client, range(1, 3))
            client.commit()
            assert agent.status()["spooled_bytes"] > 0
        finally:
            seaweed.process.send_signal(signal.SIGCONT)
    recovered(agent)
    assert_stored_once(agent, 3)


def test_the_spool_keeps_to_its_bound_and_the_rest_waits(on_s3, gate):
    agent = start_one(on_s3, 'spool_bytes = "100KiB"')
    gate.shut()
    with Client(agent) as client:
        for step in range(3):
            client.dump(step, np.zeros(40 << 10, np.uint8))
            if step < 2:
                client.commit()
        store_error(agent, "it has reached [store] spool_bytes")
        spooled = Path(agent.env["TMPDIR"]).glob("*-spool-*/*/*/*")
        assert 80 << 10 < sum(path.stat().st_size for path in spooled) <= 100 << 10
        gate.open()
        client.commit()
    recovered(agent)
    assert agent.values("SELECT step FROM dumps ORDER BY 1") == [0, 1, 2]


def test_what_a_private_agent_has_spooled_is_stored_by_the_next_agent(on_s3, gate):
    on_s3.write()
    agent = on_s3[0]
    gate.shut()
    script = agent.script("from debug_agent import adapters\nadapters.attach()\nadapters.note(a=7)")
    assert "wait in the spool" in agent.run(sys.executable, script).stderr
    gate.open()
    agent.start()
    assert wait_for(lambda: agent.values("SELECT number FROM notes")) == [7]


def test_a_config_in_the_bucket_is_followed(on_s3, seaweed, gate):
    agent, key = on_s3[0], f"{on_s3.url.rpartition('/')[2]}/probes.toml"
    agent.config = f"s3://{BUCKET}/{key}"
    assert "there is no such object" in agent.cli("check", agent.config, code=2).stderr
    seaweed.put(key, b"[store]")
    status = agent.start().status()
    assert (status["config_path"], status["store"]) == (agent.config, f"{on_s3.url}/runs")
    seaweed.put(key, (text := "[store]\n[probe.p]\nmatch = '**'").encode())
    wait_for(lambda: agent.status()["config_hash"] == digest(text), "the edit")
    gate.shut()
    assert "cannot read s3://" in wait_for(lambda: agent.status()["config_error"])
    assert agent.status()["config_hash"] == digest(text)
    gate.open()
    wait_for(lambda: not agent.status()["config_error"])


def test_wrong_keys_are_refused_at_the_start_and_not_shown(on_s3):
    on_s3.write()
    wrong = {"AWS_SECRET_ACCESS_KEY": f"not-{SECRET}"}
    refused = on_s3[0].cli("start", "-c", on_s3.config, code=2, env=wrong).stderr
    assert "check the bucket and the keys" in refused
    assert SECRET not in refused


def test_a_reader_in_an_outage_fails_rather_than_skip_files(on_s3, gate, monkeypatch):
    with Client(start_one(on_s3)) as client:
        send(client, range(2))
        client.commit()
    for name, value in environment(gate.port).items():
        monkeypatch.setenv(name, value)
    store = open_store(on_s3.url)
    gate.shut()
    with pytest.raises(StoreError, match="cannot read the store"):
        store.query("FROM stats")
    gate.open()
    assert len(store.query("FROM stats")) == 2


def test_an_upload_that_is_cut_short_leaves_the_old_file(on_s3, gate, monkeypatch):
    for name, value in environment(gate.port).items():
        monkeypatch.setenv(name, value)
    (files := Files(on_s3.url)).upload("ledger", b"old")
    gate.cut_at = b"the new content"
    with pytest.raises(Unreachable):
        files.upload("ledger", gate.cut_at)
    assert files.read("ledger") == b"old"


def test_a_large_file_goes_in_parts(on_s3, tmp_path):
    (staged := tmp_path / "large").write_bytes(data := np.random.default_rng(0).bytes(33 << 20))
    (files := Files(on_s3.url)).publish(staged, "large")
    assert files.read("large") == data


def test_gc_in_a_bucket(on_s3, seaweed):
    agent = start_one(on_s3)
    with Client(agent, "old") as client:
        send(client, range(2))
        client.commit()
    agent.stop()
    removed = agent.json("gc", "--store", on_s3.url, "--max-bytes", "1")["runs"]
    assert [run["run"] for run in removed] == ["old"]
    assert seaweed.keys(f"{on_s3.url.rpartition('/')[2]}/runs/") == []
    assert agent.store().runs() == []


def test_gc_reports_a_delete_that_the_store_refuses(on_s3, seaweed, monkeypatch, capsys):
    files = Files(on_s3.url)
    files.upload(layout.MARKER, layout.marker())
    for run in ("locked", "plain"):
        files.upload(f"runs/{run}/stats/a.parquet", b"rows")
    call = s3fs.S3FileSystem._call_s3

    async def with_a_lock(fs, method, *arguments, **options):
        """Answers as S3 does: with success, and the keys that it has kept."""
        keys = options.get("Delete", {}).get("Objects", [])
        if any("locked" in key["Key"] for key in keys):
            return {"Errors": [key | {"Code": "AccessDenied"} for key in keys]}
        return await call(fs, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", with_a_lock)
    monkeypatch.setenv("TMPDIR", on_s3[0].env["TMPDIR"])
    with pytest.raises(StoreError, match=r"cannot remove run locked: .*locked/stats/a\.parquet"):
        gc(on_s3.url, max_bytes="1", as_json=True)
    printed = json.loads(capsys.readouterr().out)
    assert [run["run"] for run in printed["runs"]] == ["plain"]
    assert (printed["freed_bytes"], printed["left_bytes"]) == (4, 4)

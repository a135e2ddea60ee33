"""Sharded tensors, on four CPU devices."""

import json
import re

import numpy as np
import pytest

from debug_agent.adapters.core.record import portable
from debug_agent.adapters.torch_xla.spmd import tiling
from tests.harness import ROOT, Agent
from tests.reference import assert_histogram, assert_statistics, checksum

CONFIG = """
    [probe.p]
    match = "**"
    actions = ["checksum", "dump"]
    [probe.counted]
    match = ["tiled", "replicas", "derived"]
    actions = ["histogram"]
    [explain]
    executions = true
"""

PROGRAM = """
    import json, os, numpy as np, torch, torch_xla
    from torch_xla import runtime
    from torch_xla.debug import metrics
    from torch_xla.distributed import spmd
    from debug_agent import adapters

    runtime.use_spmd()
    adapters.attach(required=True)
    mesh = spmd.Mesh(np.arange(4), (2, 2), ("a", "b"))
    whole = torch.arange(48.0).reshape(8, 6)

    def sharded(spec, value=whole):
        return spmd.mark_sharding(value.to("xla"), mesh, spec)

    adapters.inspect(sharded(("b", "a")), "tiled")
    adapters.inspect(sharded((None, "a")).global_tensor, "replicas")
    torch_xla.sync()
    adapters.inspect(sharded(("a", "b")).global_tensor * 2, "derived")
    adapters.inspect(sharded(("a", None), whole[:5]), "uneven")
    torch_xla.sync(wait=True)
    adapters.flush()
    counts = [metrics.metric_data("ExecuteReplicatedTime")[0]]
    adapters.detach()

    adapters.attach(run="reads", required=True)
    (sharded(("a", "b")).global_tensor + 1).cpu()
    counts.append(metrics.metric_data("ExecuteReplicatedTime")[0] - counts[0])
    adapters.detach()

    from debug_agent.adapters.core.session import session
    from tests.adapters.torch_xla.lazy_programs import FOR_SHARDS, changed
    del os.environ["DEBUG_AGENT_STRICT"]
    drifted = {}
    for name in FOR_SHARDS:
        with changed(name):
            adapters.attach(run="changed", required=True)
        result = adapters.inspect(sharded(("b", "a")).global_tensor, "tiled") + 1
        torch_xla.sync()
        adapters.flush(180)
        drifted[name] = result.cpu().tolist(), session.runtime.frameworks.describe()["torch_xla"]
        adapters.detach()
    print(json.dumps([counts, drifted]))
"""
WHOLE = np.arange(48, dtype=np.float32).reshape(8, 6)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    agent = Agent(tmp_path_factory.mktemp("spmd")).start(CONFIG)
    try:
        env = {"CPU_NUM_DEVICES": 4, "XLA_FLAGS": f"--xla_dump_to={agent.directory}/hlo"}
        printed = agent.python(PROGRAM, env=env | {"PYTHONPATH": ROOT}).stdout
        agent.counts, agent.drifted = json.loads(printed.splitlines()[-1])
        yield agent
    finally:
        agent.close()


def test_b8_nothing_is_gathered_and_annotated_tensors_need_no_collective(run):
    graphs = sorted((run.directory / "hlo").glob("*cpu_after_optimizations.txt"))
    collectives = [
        re.findall(r"= (.*) (all-\w+|all-to-all|collective-permute)\(", graph.read_text())
        for graph in graphs[:2]
    ]
    assert run.counts[0] == 2
    assert collectives[0] == []
    assert {name for _, name in collectives[1]} == {"all-reduce"}
    sizes = {size for shape, _ in collectives[1] for size in re.findall(r"\[(\d.*?)]", shape)}
    assert sizes == {str(portable.CELLS)}  # scalars, and the counts of one histogram


@pytest.mark.parametrize(("site", "tiles"), [("tiled", 4), ("replicas", 2)])
def test_an_annotated_tensor_has_a_row_for_each_shard(run, site, tiles):
    rows, dumps = (
        run.rows(f"SELECT * FROM {table} WHERE site = ? ORDER BY seq", site)
        for table in ("stats", "dumps")
    )
    assert len({(row["shard"]["device"], *row["shard"]["offset"]) for row in rows}) == tiles
    for row in rows:
        (top, left), (height, width) = row["shard"]["offset"], row["shape"]
        part = WHOLE[top : top + height, left : left + width]
        assert_statistics(row, part)
        assert row["checksum"] == checksum(part)
    np.testing.assert_array_equal(run.store().load(dumps[0]), WHOLE)


@pytest.mark.parametrize(("site", "expected"), [("derived", WHOLE * 2), ("uneven", WHOLE[:5])])
def test_any_other_has_one_row(run, site, expected):
    (row,) = run.rows("SELECT * FROM stats WHERE site = ?", site)
    (dump,) = run.rows("SELECT * FROM dumps WHERE site = ?", site)
    assert_statistics(row, expected)
    assert (row["shard"], row["checksum"]) == (None, checksum(expected))
    np.testing.assert_array_equal(run.store().load(dump), expected)


@pytest.mark.parametrize(("site", "factor"), [("tiled", 1), ("replicas", 1), ("derived", 2)])
def test_histograms_merge_to_that_of_the_whole(run, site, factor):
    (row,) = run.rows("FROM merged_histograms WHERE site = ?", site)
    assert_histogram(row, WHOLE * factor)


def test_the_gather_behind_the_programs_own_read_is_explained(run):
    found = run.values("SELECT cause, count FROM events WHERE kind = 'execution'", run="reads")
    assert sorted(found) == [("early tensor access", 1), ("sharded tensor read", 1)]
    assert run.counts[1] == 2


@pytest.mark.parametrize("sharding", ["{devices=[2,2]0,2,1,3}", "{devices=[2,2]<=[2,2]T(1,0)}"])
def test_a_host_takes_the_tiles_of_its_own_devices(sharding):
    counts, tiles = tiling(sharding, (8, 6), ["TPU:2", "TPU:3"])
    assert counts == (2, 2)
    assert [(t.shard.device, t.shard.offset) for t in tiles] == [
        ("TPU:2", (0, 3)),
        ("TPU:3", (4, 3)),
    ]


def test_a_private_function_for_shards_that_has_changed_does_no_harm(run):
    assert len(run.drifted) == 4
    for name, (result, state) in run.drifted.items():
        assert result == (WHOLE + 1).tolist()
        assert f"incompatible: {name} has changed" in state

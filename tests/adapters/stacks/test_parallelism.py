"""FSDP2, tensor parallelism, pipelines and Megatron's conventions, on real ranks."""

import numpy as np
import pytest

from tests.adapters.stacks.job import split_batch
from tests.adapters.stacks.training import Model, batch
from tests.reference import assert_attention

DRIFT = '[rule.every_weight]\nwhen = "rank_drift"\nevery = 2\n'
DERIVED = """
[probe.derived]
type = ["Linear", "Attention"]
tensors = ["unit_peaks", "attention_logits"]
actions = ["stats", "dump"]
steps = "0"
"""


@pytest.fixture(scope="module")
def job(launch):
    return launch("with_torch.py", DRIFT + DERIVED)


def same_on_each_rank(_site, _kind, arrays):
    np.testing.assert_array_equal(*arrays)
    return arrays[0]


def split_features(site, kind, arrays):
    return np.concatenate(arrays, 1) if site == "up" else same_on_each_rank(site, kind, arrays)


@pytest.mark.parametrize(
    ("run", "join"),
    [
        ("fsdp2", split_batch),
        ("fsdp2-compiled", split_batch),
        ("tensor", split_features),
        ("tensor-spread", same_on_each_rank),
        ("tensor-compiled", same_on_each_rank),
        ("tensor-dynamo", same_on_each_rank),
        ("pipeline-manual", split_batch),
        ("pipeline-interleaved", split_batch),
        ("Float16OptimizerWithFloat16Params", split_batch),
        ("DistributedOptimizer", split_batch),
    ],
)
def test_what_is_stored_equals_an_unsharded_run(job, run, join):
    job.check_healthy(run)
    job.check_parameters(run)
    job.check_activations(run, join)


@pytest.mark.parametrize("run", ["fsdp2", "fsdp2-by-hand", "ddp-by-hand", "averaged-by-hand"])
def test_unclipped_grad_is_averaged_and_not_clipped(job, run):
    job.check_unclipped(f"clipping-{run}")


@pytest.mark.parametrize("run", ["tensor-spread", "tensor-compiled"])
@pytest.mark.parametrize("site", ["up", "down"])
def test_peaks_of_split_units_merge_and_a_collective_is_awaited(job, run, site):
    model, x = Model(8).double(), batch(0).double()
    output = (model.up(x) if site == "up" else model(x)).detach().numpy()
    rows = job.rows(run, f"SELECT * FROM dumps WHERE tensor = 'unit_peaks' AND site = '{site}'")
    assert len(rows) == 2
    np.testing.assert_allclose(job.store.load(rows[0]), np.abs(output).max(0), 1e-5)


def test_each_rank_has_the_attention_logits_of_its_own_heads(job):
    sql = "SELECT * FROM {} WHERE tensor = 'attention_logits' ORDER BY rank"
    rows, dumps = (job.rows("heads", sql.format(table)) for table in ("stats", "dumps"))
    for row, dump, x in zip(rows, dumps, batch(0).double().view(2, 4, 5).numpy(), strict=True):
        assert_attention(row, job.store.load(dump), x @ x.T / 5**0.5, np.tri(4, dtype=bool))


def test_a_traced_pipeline_keeps_the_models_names(job):
    job.check_healthy("pipeline-traced")
    rows = job.rows("pipeline-traced", "SELECT DISTINCT rank, site FROM stats")
    found = {(row["rank"], row["site"]) for row in rows}
    assert found >= {(n // 2, f"layers.{n}.0") for n in range(4)}


@pytest.mark.parametrize(("layer", "rank"), [(1, 0), (2, 1)])
def test_a_nan_is_traced_to_the_stage_where_it_began(job, layer, rank):
    fault = job.why(f"pipeline-nan{layer}").fault
    assert (fault["site"], fault["rank"], fault["step"]) == (f"layers.{layer}.1", rank, 5)


@pytest.fixture(scope="module")
def four_ranks(launch):
    return launch("with_torch.py", ranks=4)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_shards_of_shards_merge(four_ranks, backend):
    four_ranks.check_healthy(f"both-{backend}")
    four_ranks.check_parameters(f"both-{backend}")


def test_the_replicas_of_a_stage_are_compared_with_no_groups(four_ranks):
    fault = four_ranks.why("replicated-stages").fault
    assert (fault["kind"], fault["step"], fault["site"]) == ("rank_drift", 10, "layers.3.0")

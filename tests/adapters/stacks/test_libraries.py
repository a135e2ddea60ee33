"""DeepSpeed, Trainer, Accelerate, PEFT and Lightning Fabric, each on two real ranks."""

import re

import pytest

from tests.adapters.stacks.job import split_batch
from tests.adapters.stacks.training import STEPS

REPLICATED = ["accelerate", "peft", "fabric", "zero0", "zero1", "zero2", "trainer-zero2"]


@pytest.fixture(scope="module")
def job(launch):
    return launch("with_deepspeed.py")


@pytest.mark.parametrize("run", [*REPLICATED, "zero3", "trainer-zero1", "trainer-zero3"])
def test_what_is_stored_equals_an_unsharded_run(job, run):
    job.check_healthy(run)
    job.check_parameters(run)
    job.check_activations(run, split_batch)


@pytest.mark.parametrize("run", REPLICATED)
def test_the_default_config_compares_replicas(job, run):
    assert job.why(run).unwatched == []


def test_accumulated_batches_share_a_step(job):
    job.check_healthy("zero2-accumulating")
    job.check_parameters("zero2-accumulating")


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_half_precision_weights_are_tied_to_their_masters(job, stage):
    job.check_healthy(run := f"zero{stage}-bfloat16")
    job.check_parameters(run, tolerance=0.1)


@pytest.mark.parametrize(("number", "tolerance"), [*enumerate([1e-4, 1e-4, 0.01, 0.01, 0.1])])
def test_unclipped_grad_comes_before_deepspeeds_clipping(job, number, tolerance):
    job.check_unclipped(f"clipping{number}", tolerance)


def test_each_groups_learning_rate_is_noted_once_a_step(job):
    sql = "SELECT key, count(*) AS n FROM notes WHERE key LIKE 'lr%' AND rank = 0 GROUP BY key"
    assert {row["key"]: row["n"] for row in job.rows("zero1", sql)} == {"lr": STEPS, "lr.1": STEPS}


def test_updates_that_the_loss_scaler_skips_are_steps_and_no_fault(job):
    job.check_healthy("zero2-overflowing")
    skipped = int(re.search(r"skipped (\d+)", job.output)[1])
    assert skipped > 0
    assert job.why("zero2-overflowing").skipped_steps == list(range(skipped))


def test_a_nan_is_found_while_the_weights_are_partitioned(job):
    verdict = job.why("zero3-nan")
    assert (verdict.fault["site"], verdict.fault["step"]) == ("act", 5)
    assert verdict.fault["op"] == "aten.sqrt"  # from the autograd graph, since nothing runs again

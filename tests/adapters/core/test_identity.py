import os

import pytest

from debug_agent.adapters.core.model.identity import IdentityResolver, Placement

TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.fixture
def identify(monkeypatch):
    def identify(environment, placement=None, rank=None):
        monkeypatch.setattr(os, "environ", environment)
        launch = IdentityResolver(None, rank, identify.problems.append)
        launch.update(placement)
        monkeypatch.undo()
        return launch.identity

    identify.problems = []
    return identify


def test_c9_the_framework_wins_then_rank_then_the_scheduler(identify):
    both = {"RANK": "2", "SLURM_PROCID": "1"}
    assert identify(both, Placement(3), rank=4).rank == 4
    assert identify(both, Placement(3)).rank == 3
    assert identify(both).rank == 2
    assert identify({"SLURM_PROCID": "1"}).rank == 1
    assert identify({"SLURM_PROCID": "0", "OMPI_COMM_WORLD_RANK": "5"}).rank == 5


def test_a_rank_that_is_no_number_is_reported(identify):
    assert identify({"RANK": "first", "SLURM_PROCID": "1"}).rank == 1
    assert "RANK='first' is not a rank" in identify.problems[0]


@pytest.mark.parametrize(
    "launch",
    [
        lambda n, rank: TORCHRUN | {"TORCHELASTIC_ERROR_FILE": f"/t/{n}/attempt_0/{rank}/e.json"},
        lambda n, rank: SLURM | {"SLURM_STEP_ID": str(n), "SLURM_PROCID": str(rank)},
        lambda n, rank: {"PMIX_NAMESPACE": f"job{n}", "PMIX_RANK": str(rank)},
    ],
    ids=["torchrun", "srun", "mpirun"],
)
def test_the_ranks_of_a_launch_share_a_run_and_two_launches_do_not(identify, launch):
    first, second = ({identify(launch(n, rank)).run for rank in (0, 1)} for n in (0, 1))
    assert len(first) == len(second) == 1
    assert first != second


def test_two_scripts_in_one_batch_job_are_two_runs(identify):
    job = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0"}
    assert identify(job).run != identify(job).run
    assert identify(job | {"DEBUG_AGENT_RUN": "mine"}).run == "mine"

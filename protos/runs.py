"""The environment variables that give a process its run and rank, and how new names are made."""

import hashlib
import os
import time

RUN_VARIABLE = "DEBUG_AGENT_RUN"

LAUNCH_VARIABLE = "DEBUG_AGENT_LAUNCH"
"""The run name that `debug-agent run` generated. Ranks that span nodes prefer a name that they all
share, if they have one."""

# mpirun inside a Slurm job leaves the batch script's SLURM_PROCID in place, so MPI comes first.
RANK_VARIABLES = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "SLURM_PROCID",
)


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]

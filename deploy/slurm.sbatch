#!/usr/bin/env bash
# A private agent and a torchrun on each node; the script needs no change.
#   sbatch deploy/slurm.sbatch /shared/probes.toml train.py [ARGUMENTS...]
#
# Tested: never run under Slurm. A test runs it on one node, with stand-ins for srun and scontrol.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
# The one task holds all eight ranks, their data loaders and the agent. By default it gets one CPU.
#SBATCH --cpus-per-task=32
set -euo pipefail

config=${1:?give the config, on a shared file system or as a URL, then the training script}
shift
debug-agent check "$config" > /dev/null

# A job that is requeued keeps its name, and so becomes a new attempt of the same run.
export DEBUG_AGENT_RUN=${DEBUG_AGENT_RUN:-slurm-$SLURM_JOB_ID}
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

# In some versions of Slurm, srun does not inherit --cpus-per-task from sbatch.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-32}

exec srun debug-agent run --config "$config" -- \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-8}" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="${hosts%%$'\n'*}:${MASTER_PORT:-29500}" "$@"

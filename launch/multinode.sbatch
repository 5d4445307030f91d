#!/usr/bin/env bash
# One engine over all the GPUs of a Slurm job. Its first rank, the sidecar and the frontend run on
# the job's first node.
# Usage, from a folder that all nodes share: sbatch multinode.sbatch MODEL [options of `up`]
#SBATCH --job-name=trtllm-sidecar
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
# Time to drain before the job's time limit.
#SBATCH --signal=B:TERM@90
set -euo pipefail

# Every node reads the engine's config file, which `up` writes here.
export TMPDIR=$SLURM_SUBMIT_DIR

# For a container, add its options to srun, with a mount of that folder.
exec trtllm-sidecar up \
  --launcher="srun --mpi=pmix --kill-on-bad-exit --export=ALL,TMPDIR=/tmp trtllm-llmapi-launch" \
  --tp-size="$SLURM_NTASKS" --kv-event-hosts="$SLURM_JOB_NODELIST" "$@"

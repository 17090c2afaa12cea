#!/bin/bash
# The paper's training: 8 nodes of 8 GPUs, in 4 pipeline stages. Build the data first, with no GPU:
#
#   quartz build recipes/paper-7b.toml --out /shared/runs/7b --until encode
#   sbatch recipes/slurm.sbatch recipes/paper-7b.toml /shared/runs/7b --pipeline 4
#
# Submit it once for each time limit that the training needs. The jobs run one after another, and
# each goes on from the last checkpoint.
#
#SBATCH --job-name=quartz
#SBATCH --dependency=singleton
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=2-00:00:00
# Ten minutes before the limit, training is told to finish its step and save.
#SBATCH --signal=TERM@600

set -euo pipefail
recipe=$1 run=$2
shift 2

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# Or torchrun kills its processes 30 s after it has passed the signal on.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

# Without --kill-on-bad-exit, the other nodes would wait out NCCL's timeout after one has failed.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --master-addr "$first_node" --master-port 29500 \
    -m smokyquartz build "$recipe" --out "$run" "$@"

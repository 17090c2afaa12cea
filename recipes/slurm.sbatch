#!/bin/bash
# The paper's training: 8 nodes of 8 GPUs, in 4 pipeline stages. Build the data first, with no GPU:
#
#   quartz build recipes/paper-7b.toml --out /shared/runs/7b --until encode
#   sbatch recipes/slurm.sbatch recipes/paper-7b.toml /shared/runs/7b --pipeline 4
#
# A job that runs out of time saves its step and requeues itself. Slurm requeues one that loses a
# node. Either goes on from the last checkpoint.
#
#SBATCH --job-name=quartz
#SBATCH --dependency=singleton
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=2-00:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the limit, this script is warned.
#SBATCH --signal=B:USR1@600

set -euo pipefail
recipe=$1 run=$2
shift 2

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# Or torchrun kills its processes 30 s after it has passed the signal on.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

stop_and_requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID" # reaches the ranks, and not this script
    wait "$training" && exit
    # The bound stops a job whose time limit is too short for a single step.
    [ "${SLURM_RESTART_COUNT:-0}" -lt 100 ] && scontrol requeue "$SLURM_JOB_ID"
    exit 1
}

# Without --kill-on-bad-exit, the other nodes would wait out NCCL's timeout after one has failed.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --master-addr "$first_node" --master-port 29500 \
    -m smokyquartz build "$recipe" --out "$run" "$@" &
training=$! # in the background, since bash runs no trap during a command
trap stop_and_requeue USR1
wait "$training"

#!/usr/bin/env bash
# Trains on every GPU of an allocation. Run the earlier stages first, so that no GPU waits for them:
#   sbatch train-on-nodes.sbatch drift-7b.yaml
# The store's file system must honour flock across nodes. On Lustre that is a mount option.
#SBATCH --job-name=driftline-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=train-%j.log

exec .venv/bin/driftline run "${1:?name a recipe}" --until train \
    --set train.launch.nodes="$SLURM_JOB_NUM_NODES" \
    --set train.launch.processes=auto \
    --set train.launch.each_node="srun --ntasks-per-node=1"

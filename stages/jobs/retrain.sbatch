#!/usr/bin/env bash
# Submit it from the folder that holds the recipe and .venv, by hand or from cron:
#   sbatch retrain.sbatch nightly.yaml
# The store's file system must honour flock across nodes. On Lustre that is a mount option.
#SBATCH --job-name=driftline-retrain
#SBATCH --dependency=singleton
#SBATCH --gpus=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=retrain-%j.log

# With exec, Slurm's SIGTERM reaches Driftline itself. A job that is stopped resumes the next time.
exec .venv/bin/driftline retrain "${1:-nightly.yaml}"

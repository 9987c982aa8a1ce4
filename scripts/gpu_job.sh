#!/usr/bin/env bash
# A whole study in one Slurm job, on every GPU that it gets. With torchfos' environment active:
#   sbatch --partition=gpu scripts/gpu_job.sh STUDY
# If the job is killed, submit it again: finished subjects are kept.
#SBATCH --job-name=torchfos
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --requeue
set -euo pipefail
torchfos doctor
torchfos fit --local "$1"

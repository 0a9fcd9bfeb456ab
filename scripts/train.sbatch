#!/usr/bin/env bash
# Shares a study's seeds among Slurm tasks, one a GPU. From the project's environment:
#
#     sbatch scripts/train.sbatch --config=sample --config.data.root=DATA/sample --workdir=runs/sample
#
# The data and the workdir must be on a file system that every node sees. Submit the same command again to go on, with
# any number of nodes. Options before the script's name replace those below.
#SBATCH --job-name=latent_ood
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Two minutes before the time limit, each task saves its last finished epoch and leaves.
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

# A node's tasks split its GPUs among themselves.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python -m latent_ood.train "$@"

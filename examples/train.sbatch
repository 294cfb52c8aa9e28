#!/bin/bash
# Trains under Slurm, with one instance for each task: sbatch examples/train.sbatch
#SBATCH --job-name=poprun-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Instances on different nodes prove to each other that they know this.
POPDIST_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export POPDIST_SECRET

# The replica count fixes the result, so the job may come back on fewer nodes. When Slurm
# pre-empts it, the instances save, and --resume lets the requeued job carry on.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    poprun-rs --num-replicas 8 --threads "$SLURM_CPUS_PER_TASK" \
    train --output "run-$SLURM_JOB_ID" --resume --json

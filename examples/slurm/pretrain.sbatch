#!/bin/bash
# sbatch --nodes=8 --time=20:00:00 [--partition=...] examples/slurm/pretrain.sbatch [training flags]
#
#SBATCH --job-name=sagpt
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit: enough for one step, the save under way, and its own.
#SBATCH --signal=B:USR1@600

PATH=$PATH:${SLURM_SUBMIT_DIR:-.}/.venv/bin
# For `bash THIS_FILE --dry-run`, which reads the lines above in Slurm's place.
export SAGPT_JOB_FILE=$0
: "${SLURM_JOB_NAME:=$(sed -n 's/^#SBATCH --job-name=//p' "$0")}"
# The job rolls back after a divergence, unless your flags say otherwise or leave it no way to.
ROLLBACK=(--on-divergence rollback)
if [[ " $* " =~ \ --(on-divergence|no-save-optim) ]]; then ROLLBACK=(); fi
exec sagpt launch --async-save "${ROLLBACK[@]}" "$@"

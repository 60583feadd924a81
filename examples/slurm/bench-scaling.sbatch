#!/bin/bash
# sbatch --nodes=8 examples/slurm/bench-scaling.sbatch [--json] [training flags]
#
#SBATCH --job-name=bench-scaling
#SBATCH --nodes=2
#SBATCH --time=01:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --exclusive
#SBATCH --mem=0

PATH=$PATH:$SLURM_SUBMIT_DIR/.venv/bin
exec sagpt bench scaling "$@"

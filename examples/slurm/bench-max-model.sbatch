#!/bin/bash
# sbatch --nodes=8 examples/slurm/bench-max-model.sbatch [--json] [training flags]
#
#SBATCH --job-name=bench-max-model
#SBATCH --nodes=1
#SBATCH --time=02:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --exclusive
#SBATCH --mem=0

PATH=$PATH:$SLURM_SUBMIT_DIR/.venv/bin
exec sagpt bench max-model "$@"

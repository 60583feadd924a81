#!/bin/bash
# sbatch --nodes=8 examples/slurm/bench-allreduce.sbatch --nominal-gbit 400 [--pairwise] [--json]
#
#SBATCH --job-name=bench-allreduce
#SBATCH --nodes=2
#SBATCH --time=00:20:00
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --exclusive
#SBATCH --mem=0

PATH=$PATH:$SLURM_SUBMIT_DIR/.venv/bin
exec sagpt bench allreduce "$@"

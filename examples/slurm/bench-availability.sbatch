#!/bin/bash
# sbatch --begin=03:00 examples/slurm/bench-availability.sbatch [--json] [sbatch flags]
# The command needs no job. This file asks at another hour, and counts its own node as in use.
#
#SBATCH --job-name=bench-availability
#SBATCH --ntasks=1
#SBATCH --time=00:05:00
#SBATCH --mem=0

PATH=$PATH:$SLURM_SUBMIT_DIR/.venv/bin
exec sagpt bench availability "$@"

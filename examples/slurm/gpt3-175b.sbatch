#!/bin/bash
# sbatch examples/slurm/gpt3-175b.sbatch --corpus DIR [more training flags]
# GPT-3's shape, fully sharded, on nodes of 4 x V100-32GB. Run rehearsal.sbatch first.
# gpt3-175b-pipeline.sbatch is predicted to be several times faster: see docs/planning.md.
# A checkpoint is 2.1 TB, and with its milestones the disk needs 33.5 TB.
#
#SBATCH --job-name=gpt3-175b
#SBATCH --nodes=128
#SBATCH --time=20:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@1800

SIZE=(--preset gpt3-175b --micro-batch-size 12)

PATH=$PATH:${SLURM_SUBMIT_DIR:-.}/.venv/bin
# For `bash THIS_FILE --dry-run`, which reads the lines above in Slurm's place.
export SAGPT_JOB_FILE=$0
: "${SLURM_JOB_NAME:=$(sed -n 's/^#SBATCH --job-name=//p' "$0")}"
# The job rolls back after a divergence, unless your flags say otherwise or leave it no way to.
ROLLBACK=(--on-divergence rollback)
if [[ " $* " =~ \ --(on-divergence|no-save-optim) ]]; then ROLLBACK=(); fi
exec sagpt launch "${SIZE[@]}" --run-dir "runs/$SLURM_JOB_NAME" "${ROLLBACK[@]}" \
    --fp16 --tensor-model-parallel-size 4 --sequence-parallel --sharding full \
    --recompute-granularity full --async-save --save-interval 5 \
    --save-retain-interval 10000 --keep-checkpoints 3 --distributed-timeout-minutes 40 "$@"

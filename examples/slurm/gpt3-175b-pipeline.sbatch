#!/bin/bash
# sbatch THIS_FILE --corpus DIR [more training flags]
# Written by `sagpt plan`. Predicted: 135 s a step, 23,319 tokens/s.
# A checkpoint is 2.1 TB and takes about 424 s. One is saved every 20 steps, and the last 3 stay,
# with a milestone every 10,000. The disk needs 33.5 TB. With --async-save, training waits 3.3 s for
# each, which adds 0.12% to its time, and a node keeps up to 17.1 GiB of it in host memory.
#
#SBATCH --job-name=gpt3-175b-pipeline
#SBATCH --nodes=128
#SBATCH --time=20:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@1800

PATH=$PATH:${SLURM_SUBMIT_DIR:-.}/.venv/bin
# For `bash THIS_FILE --dry-run`, which reads the lines above in Slurm's place.
export SAGPT_JOB_FILE=$0
: "${SLURM_JOB_NAME:=$(sed -n 's/^#SBATCH --job-name=//p' "$0")}"
# The job rolls back after a divergence, unless your flags say otherwise or leave it no way to.
ROLLBACK=(--on-divergence rollback)
if [[ " $* " =~ \ --(on-divergence|no-save-optim) ]]; then ROLLBACK=(); fi
exec sagpt launch --run-dir "runs/$SLURM_JOB_NAME" "${ROLLBACK[@]}" \
    --preset gpt3-175b --seq-length 1024 --fp16 --accumulate-allreduce-grads-in-fp32 \
    --tensor-model-parallel-size 4 --pipeline-model-parallel-size 32 --sequence-parallel \
    --sharding optimizer --micro-batch-size 1 --global-batch-size 3072 --save-interval 20 \
    --save-retain-interval 10000 --keep-checkpoints 3 --async-save \
    --distributed-timeout-minutes 38 "$@"

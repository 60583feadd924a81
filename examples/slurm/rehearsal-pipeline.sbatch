#!/bin/bash
# sbatch THIS_FILE --corpus DIR [more training flags]
# Written by `sagpt plan`. The layout planned for gpt3-175b, with a tiny model. One run, with PP and
# then DP across the nodes.
#
#SBATCH --job-name=rehearsal-tp2-cp1-pp2x1-dp2-optimizer-fp16-4401de5d
#SBATCH --nodes=2
#SBATCH --time=01:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

PATH=$PATH:${SLURM_SUBMIT_DIR:-.}/.venv/bin
# For `bash THIS_FILE --dry-run`, which reads the lines above in Slurm's place.
export SAGPT_JOB_FILE=$0
: "${SLURM_JOB_NAME:=$(sed -n 's/^#SBATCH --job-name=//p' "$0")}"
# The job rolls back after a divergence, unless your flags say otherwise or leave it no way to.
ROLLBACK=(--on-divergence rollback)
if [[ " $* " =~ \ --(on-divergence|no-save-optim) ]]; then ROLLBACK=(); fi
sagpt launch --run-dir "runs/$SLURM_JOB_NAME" "${ROLLBACK[@]}" \
    --preset tiny --num-attention-heads 8 --seq-length 128 --train-iters 4 --eval-iters 1 \
    --prefix-from 0.2 --fp16 --accumulate-allreduce-grads-in-fp32 --attention-kernel tiled \
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 4 --sequence-parallel \
    --sharding optimizer --micro-batch-size 2 --global-batch-size 16 --async-save \
    --exit-interval 2 "$@" || exit
exec sagpt launch --run-dir "runs/$SLURM_JOB_NAME" "${ROLLBACK[@]}" \
    --preset tiny --num-attention-heads 8 --seq-length 128 --train-iters 4 --eval-iters 1 \
    --prefix-from 0.2 --fp16 --accumulate-allreduce-grads-in-fp32 --attention-kernel tiled \
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel \
    --sharding optimizer --micro-batch-size 2 --global-batch-size 16 --async-save "$@"

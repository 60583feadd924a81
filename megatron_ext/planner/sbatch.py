"""Write a plan as an sbatch file, and as a rehearsal that two nodes can run."""

from __future__ import annotations

import math
import shlex
import textwrap
from dataclasses import replace

from megatron_ext.planner.job import Job
from megatron_ext.planner.plan import Plan, layout_flags

TEMPLATE = """\
#!/bin/bash
# sbatch THIS_FILE --corpus DIR [more training flags]
# Written by `sagpt plan`. {remark}
#
#SBATCH --job-name={name}
#SBATCH --nodes={nodes}
#SBATCH --time={time}
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:{per_node}
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@{warning}

PATH=$PATH:$SLURM_SUBMIT_DIR/.venv/bin
exec sagpt launch --run-dir "runs/$SLURM_JOB_NAME" \\
{flags} "$@"
"""
SAVE_SECONDS = 1500  # allowed for a checkpoint between Slurm's warning and its time limit
WATCHDOG_SHARE = 0.8  # of --distributed-timeout-minutes, after which a rank counts as hung
LEAST_HOURS = 20


def job_script(plan: Plan, tokens: float | None = None) -> str:
    job = plan.job
    # The warning may come just as a step begins, and that step may be slower than predicted.
    warning = SAVE_SECONDS + 60 * math.ceil(2 * plan.time.seconds / 60)
    minutes = math.ceil(warning / WATCHDOG_SHARE / 60)  # so it never ends what Slurm still allows
    flags = [*plan.flags, "--keep-checkpoints", "3", "--distributed-timeout-minutes", str(minutes)]
    if tokens:
        steps = math.ceil(tokens / (job.layout.global_batch_size * job.seq_length))
        flags += ["--train-iters", str(steps)]
    return TEMPLATE.format(
        remark=f"Predicted: {plan.time.seconds:.3g} s a step.",
        name=plan.preset,
        nodes=job.nodes,
        time=f"{max(LEAST_HOURS, math.ceil(4 * warning / 3600))}:00:00",
        per_node=job.cluster.gpus_per_node,
        warning=min(warning, 2**16 - 1),  # the most that Slurm takes
        flags=_wrapped(flags),
    )


def rehearsal_script(plan: Plan) -> str:
    small = _scaled_down(plan.job)
    return TEMPLATE.format(
        remark=f"The layout planned for {plan.preset}, with a tiny model.",
        name=_rehearsal_name(small),
        nodes=small.nodes,
        time="01:00:00",
        per_node=small.cluster.gpus_per_node,
        warning=300,
        flags=_wrapped(_rehearsal_flags(small)),
    )


def rehearsal_command(plan: Plan) -> str:
    """Build a torchrun command that rehearses on the CPU, since GPUs may be fewer than ranks."""
    small = _scaled_down(plan.job)
    launcher = f"env CUDA_VISIBLE_DEVICES= torchrun --nproc-per-node {small.layout.world_size}"
    program = ["-m", "megatron_ext.pretrain", "--run-dir", f"runs/{_rehearsal_name(small)}-local"]
    return shlex.join([*launcher.split(), *program, *_rehearsal_flags(small)])


def _scaled_down(job: Job) -> Job:
    """Shrink a job but keep every kind of parallelism. Four stages still have middle ones."""
    layout, per_node = job.layout, job.cluster.gpus_per_node
    tp = 2 ** min(3, layout.tp.bit_length() - 1)
    pp, dp = 4 if layout.pp >= 4 else min(layout.pp, 2), min(layout.dp, 2)
    while tp * pp * dp > 2 * per_node and max(tp, pp) > 2:
        tp, pp = (tp // 2, pp) if tp > 2 else (tp, pp // 2)
    world = tp * pp * dp
    most = min(per_node, max(1, world // min(job.nodes, 2)))
    small = replace(
        layout,
        world_size=world,
        tp=tp,
        pp=pp,
        chunks=min(layout.chunks, 2),
        micro_batch_size=2,
        global_batch_size=2 * dp * max(pp, 2),
    )
    cluster = replace(job.cluster, gpus_per_node=2 ** (most.bit_length() - 1))
    return replace(job, layout=small, cluster=cluster)


def _rehearsal_name(small: Job) -> str:
    """Name the run after its layout, so that it never resumes another one's finished run."""
    layout = small.layout
    split = f"tp{layout.tp}-pp{layout.pp}x{layout.chunks}-dp{layout.dp}"
    return f"rehearsal-{split}-{layout.sharding}-{small.recompute}-{small.dtype}"


def _rehearsal_flags(small: Job) -> list[str]:
    layers = max(2, small.layout.pp * small.layout.chunks)
    # The kernel that `auto` takes depends on the length, and a rehearsal should meet the same one.
    length = 512 if small.fused_attention else 128
    size = f"--preset tiny --num-layers {layers} --hidden-size 128 --num-attention-heads 8"
    short = f"--seq-length {length} --train-iters 4 --eval-iters 1"
    return [*size.split(), *short.split(), *layout_flags(small)]


def _wrapped(flags: list[str]) -> str:
    """Wrap flags into shell lines, breaking only before a flag."""
    joined = shlex.join(flags).replace(" ", "\0").replace("\0--", " --")
    lines = textwrap.wrap(joined, 88, break_on_hyphens=False)
    return " \\\n".join(f"    {line}" for line in lines).replace("\0", " ")

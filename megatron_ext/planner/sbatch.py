"""Write a plan as an sbatch file, and as a rehearsal that two nodes can run."""

from __future__ import annotations

import math
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from megatron_ext.planner import rehearsal
from megatron_ext.planner.assumptions import warnings
from megatron_ext.planner.job import Job
from megatron_ext.planner.plan import Plan
from megatron_ext.planner.saving import describe_saves, host_shortage
from megatron_ext.planner.shape_flags import shape_flags
from megatron_ext.util.errors import UsageError

TEMPLATE = """\
#!/bin/bash
# sbatch THIS_FILE --corpus DIR [more training flags]
{remarks}
#
#SBATCH --job-name={name}
#SBATCH --nodes={nodes}
#SBATCH --time={time}
#SBATCH --ntasks-per-node=1
{gres}#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@{warning}

PATH=$PATH:${{SLURM_SUBMIT_DIR:-.}}/.venv/bin
# For `bash THIS_FILE --dry-run`, which reads the lines above in Slurm's place.
export SAGPT_JOB_FILE=$0
: "${{SLURM_JOB_NAME:=$(sed -n 's/^#SBATCH --job-name=//p' "$0")}}"
{rollback}{launches}
"""
ROLLBACK = """\
# The job rolls back after a divergence, unless your flags say otherwise or leave it no way to.
ROLLBACK=(--on-divergence rollback)
if [[ " $* " =~ \\ --(on-divergence|no-save-optim) ]]; then ROLLBACK=(); fi
"""
SAVE_SECONDS = 1500  # the least allowed for a checkpoint between Slurm's warning and its time limit
WATCHDOG_SHARE = 0.8  # of --distributed-timeout-minutes, after which a rank counts as hung
LEAST_HOURS = 20
LINE_WIDTH = 88
RUN_LENGTH_FLAGS = ("--train-iters", "--train-samples", "--epochs")


def job_script(plan: Plan, tokens: float | None = None, passed_on: Sequence[str] = ()) -> str:
    """Write a plan's job. The user's other flags are `passed_on`, and replace the job's own."""
    job, saves = plan.job, plan.saves(tokens)
    # The warning may come just as a step begins. An exit waits for a background save that is under
    # way and then for its own, and all of them may be slower than planned.
    seconds = max(SAVE_SECONDS, 3 * saves.save_seconds) + 2 * plan.time.seconds
    warning = 60 * math.ceil(seconds / 60)
    minutes = math.ceil(warning / WATCHDOG_SHARE / 60)  # so it never ends what Slurm still allows
    flags, given = plan.flags, {word.partition("=")[0] for word in passed_on}
    plans_saves = given.isdisjoint(saves.flags[::2])  # its three flags depend on each other
    if plans_saves:
        flags += saves.flags
    if "--async-save" in given and not saves.in_background:
        raise UsageError(f"{host_shortage(job)}: drop the flag, or add nodes")
    if "--async-save" not in given and saves.in_background:
        flags.append("--async-save")
    rolls_back = given.isdisjoint(("--on-divergence", "--no-save-optim"))
    if "--distributed-timeout-minutes" not in given:
        flags += ["--distributed-timeout-minutes", str(minutes)]
    if tokens and given.isdisjoint(RUN_LENGTH_FLAGS):
        flags += ["--train-iters", str(plan.steps(tokens))]
    flags += passed_on
    per_node = job.cluster.gpus_per_node if job.cluster.has_gpus else 0
    remark = f"Predicted: {plan.time.seconds:.3g} s a step, {plan.tokens_per_second:,.0f} tokens/s."
    remarks = [remark, describe_saves(saves)] if plans_saves else [remark]
    return TEMPLATE.format(
        remarks=_remarks(*remarks, *warnings(plan)),
        name=_job_name(plan),
        nodes=job.nodes,
        time=f"{max(LEAST_HOURS, math.ceil(4 * warning / 3600))}:00:00",
        gres=_gres(per_node),
        warning=min(warning, 2**16 - 1),  # the most that Slurm takes
        rollback=ROLLBACK if rolls_back else "",
        launches=f"exec {_launch(job, per_node, flags, rolls_back)}",
    )


def rehearsal_script(plan: Plan) -> str:
    """Write a job that tries the plan's layout with a tiny model."""
    jobs, launches = rehearsal.small_jobs(plan.job), []
    per_node = max(job.cluster.gpus_per_node for job in jobs) if plan.job.cluster.has_gpus else 0
    saving = ["--async-save"] if plan.saves().in_background else []
    for small in jobs[:-1]:
        pause = ["--exit-interval", str(rehearsal.STEPS_A_LAYOUT)]
        flags = [*rehearsal.small_flags(small, len(jobs)), *saving, *pause]
        launches.append(f"{_launch(small, per_node, flags)} || exit")
    flags = [*rehearsal.small_flags(jobs[-1], len(jobs)), *saving]
    launches.append(f"exec {_launch(jobs[-1], per_node, flags)}")
    remark = f"The layout planned for {_job_name(plan)}, with a tiny model."
    if kinds := " and then ".join(map(str.upper, rehearsal.crossing(plan.job))):
        remark += f" One run, with {kinds} across the nodes."
    return TEMPLATE.format(
        remarks=_remarks(remark),
        name=rehearsal.run_name(jobs),
        nodes=jobs[-1].nodes,
        time="01:00:00",
        gres=_gres(per_node),
        warning=300,
        rollback=ROLLBACK,
        launches="\n".join(launches),
    )


def rehearsal_command(plan: Plan) -> str:
    """Build a torchrun command that rehearses on the CPU, since GPUs may be fewer than ranks."""
    small = replace(rehearsal.small_jobs(plan.job)[-1], kernel="auto")
    launcher = f"env CUDA_VISIBLE_DEVICES= torchrun --nproc-per-node {small.layout.world_size}"
    folder = f"runs/{rehearsal.run_name([small])}-local"
    program = ["-m", "megatron_ext.pretrain", "--run-dir", folder]
    return shlex.join([*launcher.split(), *program, *rehearsal.small_flags(small)])


def _job_name(plan: Plan) -> str:
    """Name the job, and so its run folder, after the preset unless the shape is another."""
    shape = plan.job.shape
    if not shape_flags(shape, plan.preset, plan.job.seq_length):
        return plan.preset
    size = shape.parameter_count()
    return shape.architecture + (f"-{size / 1e9:.3g}b" if size > 999e6 else f"-{size / 1e6:.3g}m")


def _remarks(first: str, *others: str) -> str:
    texts = (f"Written by `sagpt plan`. {first}", *others)
    return "\n".join(f"# {line}" for text in texts for line in textwrap.wrap(text, 98))


def _gres(gpus: int) -> str:
    return f"#SBATCH --gres=gpu:{gpus}\n" if gpus else ""


def _launch(job: Job, gpus: int, flags: list[str], rolls_back: bool = True) -> str:
    """Write a `sagpt launch` for a job that has asked Slurm for `gpus` on each node."""
    command = "sagpt launch"
    if job.cluster.gpus_per_node != gpus:
        command += f" --nproc-per-node {job.cluster.gpus_per_node}"
    if "--run-dir" not in flags:
        command += ' --run-dir "runs/$SLURM_JOB_NAME"'
    if rolls_back:
        command += ' "${ROLLBACK[@]}"'
    return f'{command} \\\n{_wrapped(flags)} "$@"'


def _wrapped(words: list[str]) -> str:
    """Wrap flags into shell lines, breaking only before a flag."""
    flags: list[str] = []  # each with its values
    for word in map(shlex.quote, words):
        if word.startswith("--"):
            flags.append(word)
        else:
            flags[-1] += f" {word}"
    lines = flags[:1]
    for flag in flags[1:]:
        if len(lines[-1]) + 1 + len(flag) <= LINE_WIDTH:
            lines[-1] += f" {flag}"
        else:
            lines.append(flag)
    return " \\\n".join(f"    {line}" for line in lines)

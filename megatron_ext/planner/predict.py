"""Predict one command line as the trainer would run it, with no search."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.config.describe import describe_layout, describe_run
from megatron_ext.config.fast_paths import FAST_PATHS
from megatron_ext.config.flags import Flags
from megatron_ext.config.presets import PRESETS, Preset
from megatron_ext.config.run import Run
from megatron_ext.planner.budget import MemoryBudget, largest_divisor
from megatron_ext.planner.hardware import GIB, Cluster
from megatron_ext.planner.job import Job
from megatron_ext.planner.layouts import with_each_kernel
from megatron_ext.planner.plan import Plan
from megatron_ext.planner.question import Question
from megatron_ext.util.errors import UsageError


def offered_paths(cluster: Cluster) -> tuple[str, ...]:
    """Return the fast paths that `auto` takes: all of them on a GPU, and none on a CPU."""
    return FAST_PATHS if cluster.has_gpus else ()


def predict(question: Question, flags: Flags, nodes: int) -> Plan:
    """Plan the run that `flags` describe. `question` is theirs too, and has the model's shape."""
    cluster, preset, shape = question.cluster, PRESETS[question.preset], question.shape
    layout = describe_layout(flags, nodes * cluster.gpus_per_node, preset, shape)
    if problems := layout.problems(shape, question.length, question.draft_anchors):
        raise UsageError("\n".join(problems))
    asked = describe_run(flags, shape, question.length, layout, offered_paths(cluster))
    asked = replace(asked, prefix_from=question.causal_share)
    job = _fit_to_device(asked, flags, cluster, preset)
    # Where the scores have no room, `auto` stands for a kernel that keeps none.
    implied = (each for each in with_each_kernel(job) if each.kernel_is_implied)
    return Plan.of(question.preset, next(implied, job))


def _fit_to_device(run: Run, flags: Flags, cluster: Cluster, preset: Preset) -> Job:
    """Choose the micro-batch and fp32 sums as the trainer does on a GPU that is all its own."""
    sums_are_open = flags.fp16 and run.engine_facts.has_megatrons_buffers
    if "accumulate_allreduce_grads_in_fp32" in flags.given:
        sums_are_open = False
    summed_rows = run.layout.global_batch_size if sums_are_open else 0
    budget = MemoryBudget(cluster.capacity, cluster.gpu_memory_gib * GIB, summed_rows)
    kernels = with_each_kernel(Job.on(cluster, replace(run, recompute="none")))
    keeps_scores = all(job.keeps_scores for job in kernels)
    if cluster.has_gpus and sums_are_open:
        budget = budget.with_affordable_sums(run, keeps_scores)

    eval_rows = 0 if flags.eval_micro_batch_size else int(flags.eval_global_batch_size or 0)
    if flags.micro_batch_size:
        size = flags.micro_batch_size
    elif cluster.has_gpus:
        size = budget.largest_micro_batch(run, keeps_scores, eval_rows)
    else:
        most = preset.micro_batch_size * preset.seq_length // run.seq_length
        size = largest_divisor(run.layout, most, eval_rows)
    return Job.on(cluster, budget.with_micro_batch(run, size))

"""Search the parallel layouts of one model on a given number of nodes."""

from __future__ import annotations

import itertools
from bisect import insort
from collections.abc import Callable, Iterator
from dataclasses import replace

from megatron_ext.config.gradients import needs_fp32_sums
from megatron_ext.config.layout import SHARDINGS, Layout
from megatron_ext.config.run import RECOMPUTATIONS, Run
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import Memory, likely_need, peak_memory, scores_fit, worst_need
from megatron_ext.planner.plan import Plan
from megatron_ext.planner.question import Question
from megatron_ext.planner.timing import speed_limit, step_time
from megatron_ext.util.errors import UsageError

MICRO_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
MOST_CHUNKS = 8
BATCH_SLACK = 1.1  # how far a preset's batch may be rounded up to suit a layout
SHORTEST_SHARE = 2048  # of a row, for each context-parallel rank
Need = Callable[[Job, Memory], float]


def search(question: Question, nodes: int, top: int = 1) -> list[Plan]:
    """Return the `top` layouts that fit, fastest first.

    Where none does they are tight ones, and failing those, the one that comes closest.
    """
    if min(nodes, top) < 1:
        raise UsageError(f"nodes and top must be at least 1, not {nodes} and {top}")
    jobs = list(smallest_jobs(question, nodes))
    if not jobs:
        raise UsageError(why_no_layout(question, nodes))
    return rank(question, jobs, top)


def rank(question: Question, jobs: list[Job], top: int = 1) -> list[Plan]:
    for need in (worst_need, likely_need):
        if plans := fastest(question, jobs, need, top):
            return plans
    leaner = (each for job in jobs for each in _with_each_kernel(job))
    closest = min(leaner, key=lambda job: peak_memory(job).needed)
    return [Plan(question.preset, closest, peak_memory(closest), step_time(closest))]


def fastest(question: Question, jobs: list[Job], need: Need, top: int = 1) -> list[Plan]:
    """Return the `top` plans whose `need` the GPU has, over all micro-batch sizes."""
    plans: list[Plan] = []
    largest = question.micro_batch_size or MICRO_BATCHES[-1]
    limits: dict[tuple, float] = {}
    too_large: set[tuple] = set()
    # Likely winners come first, so that most of the others need not be worked out.
    for smallest in sorted(jobs, key=lambda job: RECOMPUTATIONS.index(job.recompute)):
        layout = smallest.layout
        kind = (layout.tp, layout.cp, layout.sharding, smallest.recompute)
        if kind not in limits:
            grown = replace(layout, micro_batch_size=largest)
            limits[kind] = speed_limit(replace(smallest, layout=grown, fp32_gradients=False))
        to_beat = plans[-1].tokens_per_second if len(plans) == top else 0
        if limits[kind] < to_beat or (kind, layout.pp) in too_large:
            continue
        for job in _growing(question, smallest):
            if not (found := _fitting(job, need)):
                if job is smallest and layout.chunks == 1:  # interleaving only adds activations
                    too_large.add((kind, layout.pp))
                break
            insort(plans, Plan(question.preset, *found, step_time(found[0])), key=_slowness)
            del plans[top:]
    return plans


def _slowness(plan: Plan) -> tuple[float, float]:
    return -plan.tokens_per_second, plan.memory.needed


def _with_each_kernel(job: Job) -> Iterator[Job]:
    """Yield the job, and then as it runs on a GPU that has no room for the scores.

    The flags name that kernel only if the trainer would otherwise time one that is tight.
    """
    yield job
    has_choice = job.kernel == "auto" and job.cluster.has_gpus and not job.shape.has_relative_bias
    if has_choice and job.keeps_scores and job.recompute != "selective":
        yield replace(job, kernel="tiled", kernel_is_implied=not scores_fit(job))


def _fitting(job: Job, need: Need) -> tuple[Job, Memory] | None:
    for each in _with_each_kernel(job):
        if need(each, memory := peak_memory(each)) <= job.cluster.capacity:
            return each, memory
    return None


def anything_fits(question: Question, nodes: int) -> bool:
    """Tell whether some layout fits without being tight."""
    lean = replace(question, recompute=question.recompute or "full", chunks=question.chunks or 1)
    return any(_fitting(job, worst_need) for job in smallest_jobs(lean, nodes))


def _divisors(number: int, given: int | None) -> list[int]:
    return [given] if given else [n for n in range(1, number + 1) if number % n == 0]


def _splits(question: Question, world: int) -> Iterator[Layout]:
    """Yield each way to split the model and its rows. TP stays in a node unless it is set."""
    shape, length, is_megatron = question.shape, question.length, question.engine == "megatron"
    tps = _divisors(question.cluster.gpus_per_node, question.tp)
    has_cp = is_megatron and not shape.encoder_num_layers
    cps = _divisors(shape.num_attention_heads if has_cp else 1, question.cp)
    cps = [cp for cp in cps if cp in (1, question.cp) or length >= cp * SHORTEST_SHARE]
    pps = _divisors(shape.num_layers if is_megatron else 1, question.pp)
    for tp, cp, pp in itertools.product(tps, cps, pps):
        if world % (tp * cp * pp):
            continue
        is_split = is_megatron and tp > 1 and length % (tp * cp) == 0
        for chunks in _divisors(shape.num_layers // pp if pp > 1 else 1, question.chunks):
            if chunks <= (question.chunks or MOST_CHUNKS):
                yield Layout(world, 1, 1, tp, pp, chunks, sequence_parallel=is_split, cp=cp)


def smallest_jobs(question: Question, nodes: int) -> Iterator[Job]:
    """Yield each valid layout with its smallest micro-batch."""
    for split in _splits(question, nodes * question.cluster.gpus_per_node):
        layout = _with_batch(question, split)
        if layout is None or layout.problems(question.shape, question.length):
            continue
        shardings = SHARDINGS if layout.dp_cp > 1 else ["none"]
        for sharding in [question.sharding] if question.sharding else shardings:
            job = _job(question, replace(layout, sharding=sharding), "none")
            for name in [question.recompute] if question.recompute else RECOMPUTATIONS:
                # Selective recomputation saves only the scores.
                if name != "selective" or job.keeps_scores or question.recompute:
                    yield replace(job, recompute=name)


def _job(question: Question, layout: Layout, recompute: str) -> Job:
    fp32_gradients = question.fp32_gradients
    if question.precision != "fp16":
        fp32_gradients = None
    elif fp32_gradients is None and question.engine == "megatron":
        fp32_gradients = needs_fp32_sums(question.precision, layout)
    run = Run(
        question.shape,
        question.length,
        layout,
        question.precision,
        recompute,
        question.attention_kernel,
        engine=question.engine,
        optimizer=question.optimizer,
        optimizer_options={"adafactor_beta1": question.adafactor_beta1},
        fp32_gradients=fp32_gradients,
    )
    return Job.on(question.cluster, run)


def _growing(question: Question, job: Job) -> Iterator[Job]:
    """Yield the job with each micro-batch size that divides its step."""
    yield job
    for size in () if question.micro_batch_size else MICRO_BATCHES[1:]:
        layout = replace(job.layout, micro_batch_size=size)
        if layout.global_batch_size % layout.batch_multiple == 0:
            yield _job(question, layout, job.recompute)


def _with_batch(question: Question, layout: Layout) -> Layout | None:
    """Set the batch sizes. As in the trainer, only a preset's global batch is rounded up."""
    wanted, micro = question.rows, question.micro_batch_size or 1
    batch = wanted + -wanted % (layout.batch_multiple * micro)
    if batch > wanted * (1 if question.global_batch_size else BATCH_SLACK):
        return None
    return replace(layout, micro_batch_size=micro, global_batch_size=batch)


def why_no_layout(question: Question, nodes: int) -> str:
    plainest = Layout(
        nodes * question.cluster.gpus_per_node,
        question.micro_batch_size or 1,
        question.rows,
        question.tp or 1,
        question.pp or 1,
        question.chunks or 1,
        cp=question.cp or 1,
    )
    problems = plainest.problems(question.shape, question.length)
    return f"the trainer accepts no such layout on {nodes} nodes: {'; '.join(problems)}"

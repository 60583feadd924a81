"""Search the parallel layouts of one model on a given number of nodes."""

from __future__ import annotations

import itertools
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from megatron_ext.config.layout import Layout
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.config.run import RECOMPUTATIONS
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
    """Rank `jobs` as `search` does."""
    for need in (worst_need, likely_need):
        if plans := fastest(question, jobs, need, top):
            return plans
    leaner = (each for job in jobs for each in with_each_kernel(job))
    closest = min(leaner, key=lambda job: peak_memory(job).needed)
    return [Plan.of(question.preset, closest)]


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


def with_each_kernel(job: Job) -> Iterator[Job]:
    """Yield the job, and then as it runs on a GPU that has no room for the scores.

    The flags name that kernel only if the trainer would otherwise time one that is tight.
    """
    yield job
    needs_scores = job.shape.has_relative_bias or job.attention_dropout  # `tiled` has neither
    has_choice = job.kernel == "auto" and job.cluster.has_gpus and not needs_scores
    if has_choice and job.keeps_scores and job.recompute != "selective":
        yield replace(job, kernel="tiled", kernel_is_implied=not scores_fit(job))


def _fitting(job: Job, need: Need) -> tuple[Job, Memory] | None:
    for each in with_each_kernel(job):
        if need(each, memory := peak_memory(each)) <= job.cluster.capacity:
            return each, memory
    return None


def anything_fits(question: Question, nodes: int) -> bool:
    """Tell whether some layout fits without being tight."""
    chunks = None if question.chunk_layers else question.chunks or 1
    lean = replace(question, recompute=question.recompute or "full", chunks=chunks)
    return any(_fitting(job, worst_need) for job in smallest_jobs(lean, nodes))


def _divisors(number: int, given: int | None) -> list[int]:
    return [given] if given else [n for n in range(1, number + 1) if number % n == 0]


def _splits(question: Question, world: int) -> Iterator[Layout]:
    """Yield each way to split the model and its rows. TP stays in a node unless it is set."""
    shape, length = question.shape, question.length
    can_split = question.engine_facts.splits_rows_and_layers
    tps = _divisors(question.cluster.gpus_per_node, question.tp)
    has_cp = can_split and shape.facts.has_context_parallelism
    cps = _divisors(shape.num_attention_heads if has_cp else 1, question.cp)
    cps = [cp for cp in cps if cp in (1, question.cp) or length >= cp * SHORTEST_SHARE]
    pps = _divisors(shape.num_layers if can_split else 1, question.pp)
    for tp, cp, pp in itertools.product(tps, cps, pps):
        if world % (tp * cp * pp):
            continue
        is_split = question.sequence_parallel
        if is_split is None:
            is_split = can_split and length % (tp * cp) == 0
        is_split = is_split and tp > 1
        for chunks in _chunks(question, pp):
            yield Layout(world, 1, 1, tp, pp, chunks, sequence_parallel=is_split, cp=cp)


def _chunks(question: Question, pp: int) -> list[int]:
    """List the numbers of interleaved chunks to try on each of `pp` stages."""
    layers = question.shape.num_layers // pp
    if question.chunks:
        return [question.chunks]
    if size := question.chunk_layers:
        return [layers // size] if layers and layers % size == 0 else []
    return [chunks for chunks in _divisors(layers if pp > 1 else 1, None) if chunks <= MOST_CHUNKS]


def smallest_jobs(question: Question, nodes: int) -> Iterator[Job]:
    """Yield each valid layout with its smallest micro-batch."""
    for split in _splits(question, nodes * question.cluster.gpus_per_node):
        layout = _with_batch(question, split)
        if layout is None or layout.problems(
            question.shape, question.length, question.draft_anchors
        ):
            continue
        for sharding in _shardings(question, layout):
            job = question.job(replace(layout, sharding=sharding), "none")
            for name in [question.recompute] if question.recompute else RECOMPUTATIONS:
                # Selective recomputation saves only the scores.
                if name != "selective" or job.keeps_scores or question.recompute:
                    yield replace(job, recompute=name)


def _shardings(question: Question, layout: Layout) -> Sequence[str]:
    """List the shardings to try. Without data parallelism there is nothing to shard over."""
    if question.sharding:
        return [question.sharding]
    possible = find_optimizer(question.optimizer).shardings
    return ["none"] if layout.dp_cp == 1 and "none" in possible else possible


def _growing(question: Question, job: Job) -> Iterator[Job]:
    """Yield the job with each micro-batch size that divides its step."""
    yield job
    for size in () if question.micro_batch_size else MICRO_BATCHES[1:]:
        layout = replace(job.layout, micro_batch_size=size)
        if layout.global_batch_size % layout.batch_multiple == 0:
            yield question.job(layout, job.recompute)


def _with_batch(question: Question, layout: Layout) -> Layout | None:
    """Set the batch sizes. As in the trainer, only a preset's global batch is rounded up."""
    wanted, micro = question.rows, question.micro_batch_size or 1
    batch = wanted + -wanted % (layout.batch_multiple * micro)
    if batch > wanted * (1 if question.global_batch_size else BATCH_SLACK):
        return None
    return replace(layout, micro_batch_size=micro, global_batch_size=batch)


def why_no_layout(question: Question, nodes: int) -> str:
    """Say which rules the plainest layout that the question allows would break."""
    plainest = Layout(
        nodes * question.cluster.gpus_per_node,
        question.micro_batch_size or 1,
        question.rows,
        question.tp or 1,
        question.pp or 1,
        question.chunks or 1,
        sequence_parallel=bool(question.sequence_parallel),
        cp=question.cp or 1,
    )
    problems = plainest.problems(question.shape, question.length, question.draft_anchors)
    if not problems and (layers := question.chunk_layers):
        problems.append(
            f"--num-layers-per-virtual-pipeline-stage {layers} must divide the layers of a stage"
        )
    return f"the trainer accepts no such layout on {nodes} nodes: {'; '.join(problems)}"

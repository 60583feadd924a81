"""Search the parallel layouts of one model on a given number of nodes."""

from __future__ import annotations

import itertools
from bisect import insort
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace

from megatron_ext.config.layout import SHARDINGS, Layout
from megatron_ext.config.presets import PRESETS, find_preset
from megatron_ext.config.shape import Shape
from megatron_ext.planner.frameworks import ENGINES
from megatron_ext.planner.hardware import Cluster
from megatron_ext.planner.job import DTYPE_BYTES, RECOMPUTATIONS, SHORTEST_TILED, Job
from megatron_ext.planner.memory import peak_memory
from megatron_ext.planner.plan import Plan
from megatron_ext.planner.timing import speed_limit, step_time
from megatron_ext.util.errors import UsageError

MICRO_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
MOST_CHUNKS = 8
BATCH_SLACK = 1.1  # how far a preset's batch may be rounded up to suit a layout


@dataclass(frozen=True)
class Question:
    """A model to train and its cluster. A field that is None is searched, or is the preset's."""

    cluster: Cluster
    preset: str = "gpt3-175b"
    _: KW_ONLY
    sizes: Mapping[str, int] = field(default_factory=dict)  # fields of `Shape` that differ
    seq_length: int | None = None
    global_batch_size: int | None = None
    dtype: str | None = None
    tp: int | None = None
    pp: int | None = None
    chunks: int | None = None
    micro_batch_size: int | None = None
    sharding: str | None = None
    recompute: str | None = None
    engine: str = "megatron"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int) and value < 1:
                raise UsageError(f"{name} must be at least 1, not {value}")
        known = {"dtype": DTYPE_BYTES, "sharding": SHARDINGS, "recompute": RECOMPUTATIONS}
        for name, choices in known.items():
            if getattr(self, name) not in (None, *choices):
                raise UsageError(f"{name} must be one of {', '.join(choices)}")
        if self.engine not in ENGINES:
            raise UsageError(f"engine must be one of {', '.join(ENGINES)}")
        if self.engine == "deepspeed" and max(self.pp or 1, self.chunks or 1) > 1:
            raise UsageError("the DeepSpeed engine has no pipeline")
        if self.dtype == "bf16" and not self.cluster.gpu.has_bf16:
            raise UsageError(f"the {self.cluster.gpu.name} has no bf16: use fp16")

    @property
    def length(self) -> int:
        return self.seq_length or find_preset(self.preset).seq_length

    @property
    def shape(self) -> Shape:
        return find_preset(self.preset).shape(max_position_embeddings=self.length, **self.sizes)

    @property
    def precision(self) -> str:
        gpu = self.cluster.gpu
        return self.dtype or ("fp32" if gpu.name == "CPU" else "bf16" if gpu.has_bf16 else "fp16")


def search(question: Question, nodes: int, top: int = 1) -> list[Plan]:
    """Return the `top` layouts that fit, fastest first, or else the one that comes closest."""
    if min(nodes, top) < 1:
        raise UsageError(f"nodes and top must be at least 1, not {nodes} and {top}")
    jobs = list(smallest_jobs(question, nodes))
    if not jobs:
        raise UsageError(why_no_layout(question, nodes))
    return rank(question, jobs, top)


def rank(question: Question, jobs: list[Job], top: int = 1) -> list[Plan]:
    plans: list[Plan] = []
    largest = question.micro_batch_size or MICRO_BATCHES[-1]
    limits: dict[tuple[int, str, str], float] = {}
    too_large: set[tuple[tuple[int, str, str], int]] = set()
    # Likely winners come first, so that most of the others need not be worked out.
    for smallest in sorted(jobs, key=lambda job: RECOMPUTATIONS.index(job.recompute)):
        layout = smallest.layout
        kind = (layout.tp, layout.sharding, smallest.recompute)
        if kind not in limits:
            grown = replace(layout, micro_batch_size=largest)
            limits[kind] = speed_limit(replace(smallest, layout=grown))
        to_beat = plans[-1].tokens_per_second if len(plans) == top else 0
        if limits[kind] < to_beat or (kind, layout.pp) in too_large:
            continue
        for job in _growing(question, smallest):
            memory = peak_memory(job)
            if memory.needed > job.cluster.capacity:
                if job is smallest and layout.chunks == 1:  # interleaving only adds activations
                    too_large.add((kind, layout.pp))
                break
            insort(plans, Plan(question.preset, job, memory, step_time(job)), key=_slowness)
            del plans[top:]
    if plans:
        return plans
    closest = min(jobs, key=lambda job: peak_memory(job).needed)
    return [Plan(question.preset, closest, peak_memory(closest), step_time(closest))]


def _slowness(plan: Plan) -> tuple[float, float]:
    return -plan.tokens_per_second, plan.memory.needed


def anything_fits(question: Question, nodes: int) -> bool:
    lean = replace(question, recompute=question.recompute or "full", chunks=question.chunks or 1)
    jobs = smallest_jobs(lean, nodes)
    return any(peak_memory(job).needed <= job.cluster.capacity for job in jobs)


def _divisors(number: int, given: int | None) -> list[int]:
    return [given] if given else [n for n in range(1, number + 1) if number % n == 0]


def smallest_jobs(question: Question, nodes: int) -> Iterator[Job]:
    """Yield each valid layout with its smallest micro-batch. TP stays in a node unless set."""
    shape, length, cluster = question.shape, question.length, question.cluster
    world, micro = nodes * cluster.gpus_per_node, question.micro_batch_size or 1
    is_fused, dtype = length >= SHORTEST_TILED, question.precision
    # Selective recomputation saves only the scores, which a fused kernel never keeps.
    useful = [name for name in RECOMPUTATIONS if name != "selective" or not is_fused]
    is_megatron, framework = question.engine == "megatron", ENGINES[question.engine]
    stages = _divisors(shape.num_layers, question.pp) if is_megatron else [1]
    for tp, pp in itertools.product(_divisors(cluster.gpus_per_node, question.tp), stages):
        if world % (tp * pp):
            continue
        counts = _divisors(shape.num_layers // pp if pp > 1 else 1, question.chunks)
        for chunks in (n for n in counts if n <= (question.chunks or MOST_CHUNKS)):
            is_split = is_megatron and tp > 1 and length % tp == 0
            bare = Layout(world, micro, 1, tp, pp, chunks, sequence_parallel=is_split)
            layout = _with_batch(question, bare, micro)
            if layout is None or layout.problems(shape, length):
                continue
            shardings = SHARDINGS if layout.dp > 1 else ["none"]
            job = Job(cluster, shape, length, layout, dtype, "none", is_fused, framework)
            for sharding in [question.sharding] if question.sharding else shardings:
                for name in [question.recompute] if question.recompute else useful:
                    yield replace(job, layout=replace(layout, sharding=sharding), recompute=name)


def _growing(question: Question, job: Job) -> Iterator[Job]:
    yield job
    for size in () if question.micro_batch_size else MICRO_BATCHES[1:]:
        if layout := _with_batch(question, job.layout, size):
            yield replace(job, layout=layout)


def _with_batch(question: Question, layout: Layout, micro: int) -> Layout | None:
    """Set the batch sizes. As in the trainer, only a preset's global batch is rounded up."""
    wanted = question.global_batch_size or PRESETS[question.preset].global_batch_size
    batch = wanted + -wanted % (layout.batch_multiple // layout.micro_batch_size * micro)
    if batch > wanted * (1 if question.global_batch_size else BATCH_SLACK):
        return None
    return replace(layout, micro_batch_size=micro, global_batch_size=batch)


def why_no_layout(question: Question, nodes: int) -> str:
    plainest = Layout(
        nodes * question.cluster.gpus_per_node,
        question.micro_batch_size or 1,
        question.global_batch_size or PRESETS[question.preset].global_batch_size,
        question.tp or 1,
        question.pp or 1,
        question.chunks or 1,
    )
    problems = plainest.problems(question.shape, question.length)
    return f"the trainer accepts no such layout on {nodes} nodes: {'; '.join(problems)}"

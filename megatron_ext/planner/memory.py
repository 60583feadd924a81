"""Predict peak memory on the fullest rank."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.planner.activations import (
    LayerBytes,
    activation_bytes,
    graph_bytes,
    layer_bytes,
    logit_bytes,
    validation_bytes,
)
from megatron_ext.planner.hardware import GIB
from megatron_ext.planner.job import Job, PipelineStage

CONTEXT_BYTES = 1.2 * GIB  # CUDA's and NCCL's own, which torch does not count
BUDGET_SHARE = 0.95  # of the free memory, which the trainer lets the likely need take
GATHERED_LAYERS = 2  # the one in use and the one being fetched
BUCKET_PARAMETERS = 40e6  # Megatron's default
FITS, TIGHT, DOES_NOT_FIT = "fits", "tight", "does not fit"
PEAK_ERROR = 0.08  # the most by which an allocated peak has been missed on a GPU
WORST_FRAGMENTATION = 0.2  # what published runs that filled their GPUs reserved beyond their peak
WORST_MARGIN = (1 + PEAK_ERROR) * (1 + WORST_FRAGMENTATION) - 1


class Memory(NamedTuple):
    """One rank's peak memory by use, in bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    gathered_layers: float
    logits: float
    scratch: float  # a weight's fresh gradient, or what the update needs beyond the activations
    headroom: float

    @property
    def needed(self) -> float:
        return sum(self)

    @property
    def allocated(self) -> float:
        return sum(self) - self.headroom


def peak_memory(
    job: Job, stages: list[PipelineStage] | None = None, graphs: bool | None = None
) -> Memory:
    """Predict the peak, by default with CUDA graphs if the trainer would take them."""
    graphs = has_graphs(job) if graphs is None else graphs
    divisions = job.shape.facts.extreme_shares(job.shape, job.layout.micro_batch_size)
    cases = [(layer_bytes(job, shares), logit_bytes(job, shares[-1])) for shares in divisions]
    of_stages = itertools.product(stages or job.stages, cases)
    return max((_stage_memory(job, stage, *case, graphs) for stage, case in of_stages), key=sum)


def has_graphs(job: Job) -> bool:
    room = BUDGET_SHARE * job.cluster.capacity
    return job.can_have_graphs and peak_memory(job, graphs=True).needed <= room


def stage_memory(job: Job, position: int) -> Memory:
    """Predict the peak of one of `job.stages`."""
    return peak_memory(job, [stage for stage in job.stages if stage.position == position])


def likely_need(job: Job, memory: Memory) -> float:
    return memory.needed


def worst_need(job: Job, memory: Memory) -> float:
    """Count the bytes needed if the peak is under-predicted and the allocator does badly too."""
    fixed = memory.headroom - job.framework.fragmentation * memory.allocated
    return memory.allocated * (1 + WORST_MARGIN) + fixed


def scores_fit(job: Job) -> bool:
    """Tell whether the trainer may find room for a kernel that keeps its scores, and time it."""
    needed = peak_memory(replace(job, kernel="softmax")).needed
    return needed <= BUDGET_SHARE * job.cluster.capacity


def verdict(job: Job, memory: Memory) -> str:
    """Say whether a job fits in the worst case, does not fit even in the best, or is tight."""
    if worst_need(job, memory) <= job.cluster.capacity:
        return FITS
    return TIGHT if memory.needed <= (1 + PEAK_ERROR) * job.cluster.capacity else DOES_NOT_FIT


def _stage_memory(
    job: Job, stage: PipelineStage, layers: list[LayerBytes], loss_bytes: float, graphs: bool
) -> Memory:
    layout, state, on_gpu = job.layout, job.state, job.cluster.has_gpus
    whole = job.parameters(stage)
    held = whole / layout.dp_cp if layout.sharding == "full" else whole
    learned = job.learned_share(stage)
    updated = learned * (whole if layout.sharding == "none" else whole / layout.dp_cp)
    kept, working = activation_bytes(job, stage, layers)
    logits = loss_bytes if stage.has_head else 0.0
    activations = kept + max(0, working - logits)  # the logits are gone before a layer needs that
    pooled = 0.0
    if graphs:  # nothing else can use their pools, so validation's layers need room beside them
        pooled, outside = graph_bytes(job, stage, layers)
        activations = pooled + max(outside, validation_bytes(job) - logits)
    is_untied = layout.pp == 1 and job.shape.untie_embeddings_and_output_weights
    embedding = stage.embeddings - (job.vocab_rows * job.shape.hidden_size if is_untied else 0)
    largest = max(embedding, job.shape.hidden_size * job.widths[2])
    gathered = _gathered(job, stage, largest) if layout.sharding == "full" else 0

    scratch, update = 2 * learned * largest * job.element, updated * state.update
    optimizer = find_optimizer(job.optimizer)
    update += optimizer.update_work(job.shape, stage.layers, layout).scratch_values * job.element
    if layout.sharding == "full" and on_gpu and job.has_megatrons_buffers:
        gathered -= _never_at_the_peak(job, stage, max(0, logits - working))
        if "weight-gradients" in job.paths:  # then only the embeddings' are fresh, and counted
            scratch = 0
    if not on_gpu and layout.dp_cp > 1:
        scratch += learned * _gloo_copies(job, whole)
    elif not on_gpu:
        update += learned * _gloo_copies(job, whole)
    scratch += max(0, update - (activations - pooled) - logits)
    moments = updated * (state.optimizer + optimizer.embedding_bytes * stage.embeddings / whole)
    cast = 2 * stage.layers * job.layer_parameters if job.fp8 else 0  # as they are, and transposed
    parts = (held * job.element + cast, learned * held * state.gradient, moments)
    passing = (activations, gathered, logits, scratch)
    headroom = (CONTEXT_BYTES if on_gpu else 0) + job.framework.fragmentation * sum(parts + passing)
    return Memory(*parts, *passing, headroom + job.cluster.extra_headroom)


def _never_at_the_peak(job: Job, stage: PipelineStage, spare_logits: float) -> float:
    """Count what `_gathered` overstates on a GPU, where a dry run shows the buckets' lives.

    A bucket waits in the dtype in which it is sent, and none exists while the logits do.
    """
    buckets = max(0, min(job.framework.gradient_buckets, stage.layers) - 1)
    queued = buckets * job.layer_parameters * job.learned_share(stage)
    narrowed = queued * (job.state.gradient - job.state.reduced)
    return narrowed + min(spare_logits, queued * job.state.reduced)


def _gloo_copies(job: Job, whole: float) -> float:
    """Count the bytes of the buckets that gloo copies to reduce-scatter them."""
    layer = job.layer_parameters + max(job.added_parameters)
    in_flight = {
        "none": 0,
        "optimizer": BUCKET_PARAMETERS if job.layout.dp_cp > 1 else whole,
        "full": job.framework.gradient_buckets * layer,
    }
    return min(whole, in_flight[job.layout.sharding]) * job.state.reduced


def _gathered(job: Job, stage: PipelineStage, largest_tensor: float) -> float:
    if job.framework.gathers_by_tensor:
        return (GATHERED_LAYERS + 1) * largest_tensor * job.element
    # The embeddings belong to no layer, so they and their gradients stay whole throughout.
    added = itertools.compress(job.added_parameters, stage.by_stack)
    layer = job.layer_parameters + max(added, default=0)
    weights = min(GATHERED_LAYERS, stage.layers) * layer + stage.embeddings
    waiting = min(job.framework.gradient_buckets, stage.layers) * layer
    gradients = (waiting + stage.embeddings) * job.learned_share(stage)
    return weights * job.element + gradients * job.state.gradient

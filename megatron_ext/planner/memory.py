"""Predict peak memory on the fullest rank."""

from __future__ import annotations

from typing import NamedTuple

from megatron_ext.planner.hardware import GIB
from megatron_ext.planner.job import Job, PipelineStage

CONTEXT_BYTES = 1.2 * GIB  # CUDA's and NCCL's own, which torch does not count
GATHERED_LAYERS = 2  # the one in use and the one being fetched
BUCKET_PARAMETERS = 40e6  # Megatron's default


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


def peak_memory(job: Job) -> Memory:
    return max((_stage_memory(job, stage) for stage in job.stages), key=sum)


def _stage_memory(job: Job, stage: PipelineStage) -> Memory:
    layout, state, on_gpu = job.layout, job.state, job.cluster.gpu.name != "CPU"
    whole = job.parameters(stage)
    held = whole / layout.dp if layout.sharding == "full" else whole
    updated = whole if layout.sharding == "none" else whole / layout.dp
    kept, working = _activations(job, stage)
    logit_bytes = job.element + job.framework.logit_copy_bytes
    # Every position counts: sooner or later a micro-batch has only short prefixes.
    logits = stage.has_head * job.tokens * job.vocab_rows * logit_bytes
    activations = kept + max(0, working - logits)  # the logits are gone before a layer needs that
    largest = max(stage.embeddings, job.shape.hidden_size * job.widths[2])
    gathered = _gathered(job, stage, largest) if layout.sharding == "full" else 0

    scratch, update = 2 * largest * job.element, updated * state.update
    if not on_gpu:
        update -= min(update, 4 * updated)  # there torch's Adam takes one tensor at a time
        if layout.dp > 1:
            scratch += _gloo_copies(job, whole)
        else:
            update += _gloo_copies(job, whole)
    scratch += max(0, update - activations - logits)
    parts = (held * job.element, held * state.gradient, updated * state.optimizer)
    passing = (activations, gathered, logits, scratch)
    headroom = on_gpu * CONTEXT_BYTES + job.framework.fragmentation * sum(parts + passing)
    return Memory(*parts, *passing, headroom + job.cluster.extra_headroom)


def _gloo_copies(job: Job, whole: float) -> float:
    """Count the bytes of the buckets that gloo copies to reduce-scatter them."""
    in_flight = {
        "none": 0,
        "optimizer": BUCKET_PARAMETERS if job.layout.dp > 1 else whole,
        "full": job.framework.gradient_buckets * job.layer_parameters,
    }
    return min(whole, in_flight[job.layout.sharding]) * job.state.reduced


def _gathered(job: Job, stage: PipelineStage, largest_tensor: float) -> float:
    if job.framework.gathers_by_tensor:
        return (GATHERED_LAYERS + 1) * largest_tensor * job.element
    # The embeddings belong to no layer, so they and their gradients stay whole throughout.
    weights = min(GATHERED_LAYERS, stage.layers) * job.layer_parameters + stage.embeddings
    waiting = min(job.framework.gradient_buckets, stage.layers) * job.layer_parameters
    return weights * job.element + (waiting + stage.embeddings) * job.state.gradient


def _activations(job: Job, stage: PipelineStage) -> tuple[float, float]:
    """Count the activation bytes kept by forward passes, and added by one layer's backward."""
    framework = job.framework
    qkv, attended, widened, ffn = job.widths
    keeps_activation = framework.keeps_mlp_activation or job.shape.swiglu
    masks = framework.dropout * 2 / job.element  # two of one byte an element
    # Each of the two norms has its input and its output kept.
    layer = (4 + masks) * job.hidden_bytes / job.sequence_shards
    layer += (qkv + attended + widened + keeps_activation * ffn) * job.tokens * job.element
    scores = job.scores * (job.element + framework.dropout * (1 + job.element))

    if job.recompute == "full":
        kept = 0 if framework.offloads_checkpoints else job.hidden_bytes / job.sequence_shards
        recomputed = layer + scores
    elif job.recompute == "selective":
        kept, recomputed = layer, scores
    else:
        kept, recomputed = layer + scores, 0
    widest_gradients = 2 * job.element * max(widened * job.tokens, job.scores)
    return kept * _layers_in_flight(job, stage), recomputed + widest_gradients + job.hidden_bytes


def _layers_in_flight(job: Job, stage: PipelineStage) -> float:
    """Count the layer forward passes that the 1F1B schedule runs ahead of their backward."""
    pp, chunks = job.layout.pp, job.layout.chunks
    later = pp - 1 - stage.position
    ahead = later + 1 if chunks == 1 else 2 * later + (chunks - 1) * pp + 1
    return min(ahead, job.layout.micro_batches * chunks) * stage.layers / chunks

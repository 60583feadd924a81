"""Predict peak memory on the fullest rank."""

from __future__ import annotations

import math
from typing import NamedTuple

from megatron_ext.config.layout import BAND
from megatron_ext.planner import kernels
from megatron_ext.planner.hardware import GIB
from megatron_ext.planner.job import Job, PipelineStage

CONTEXT_BYTES = 1.2 * GIB  # CUDA's and NCCL's own, which torch does not count
GATHERED_LAYERS = 2  # the one in use and the one being fetched
BUCKET_PARAMETERS = 40e6  # Megatron's default
LOGIT_COPY_BYTES = 6  # other frameworks keep an fp32 copy of each logit, and its gradient
FITS, TIGHT, DOES_NOT_FIT = "fits", "tight", "does not fit"
PEAK_ERROR = 0.08  # the most by which an allocated peak has been missed on a GPU
WORST_FRAGMENTATION = 0.2  # what published runs that filled their cards reserved beyond their peak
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


def peak_memory(job: Job) -> Memory:
    return max((_stage_memory(job, stage) for stage in job.stages), key=sum)


def likely_need(job: Job, memory: Memory) -> float:
    return memory.needed


def worst_need(job: Job, memory: Memory) -> float:
    """Count the bytes needed if the peak is under-predicted and the allocator does badly too."""
    fixed = memory.headroom - job.framework.fragmentation * memory.allocated
    return memory.allocated * (1 + WORST_MARGIN) + fixed


def verdict(job: Job, memory: Memory) -> str:
    """Say whether a job fits in the worst case, does not fit even in the best, or is tight."""
    if worst_need(job, memory) <= job.cluster.capacity:
        return FITS
    return TIGHT if memory.needed <= (1 + PEAK_ERROR) * job.cluster.capacity else DOES_NOT_FIT


def _stage_memory(job: Job, stage: PipelineStage) -> Memory:
    layout, state, on_gpu = job.layout, job.state, job.cluster.has_gpus
    whole = job.parameters(stage)
    held = whole / layout.dp_cp if layout.sharding == "full" else whole
    updated = whole if layout.sharding == "none" else whole / layout.dp_cp
    kept, working = _activations(job, stage)
    logits = stage.has_head * _logits(job)
    activations = kept + max(0, working - logits)  # the logits are gone before a layer needs that
    is_untied = layout.pp == 1 and job.shape.untie_embeddings_and_output_weights
    embedding = stage.embeddings - is_untied * job.vocab_rows * job.shape.hidden_size
    largest = max(embedding, job.shape.hidden_size * job.widths[2])
    gathered = _gathered(job, stage, largest) if layout.sharding == "full" else 0

    scratch, update = 2 * largest * job.element, updated * state.update
    if not on_gpu and layout.dp_cp > 1:
        scratch += _gloo_copies(job, whole)
    elif not on_gpu:
        update += _gloo_copies(job, whole)
    scratch += max(0, update - activations - logits)
    parts = (held * job.element, held * state.gradient, updated * state.optimizer)
    passing = (activations, gathered, logits, scratch)
    headroom = on_gpu * CONTEXT_BYTES + job.framework.fragmentation * sum(parts + passing)
    return Memory(*parts, *passing, headroom + job.cluster.extra_headroom)


def _logits(job: Job) -> float:
    """Count the loss's bytes. All positions count: some micro-batch has only short prefixes."""
    if not job.is_ours:
        return job.tokens * job.vocab_rows * (job.element + LOGIT_COPY_BYTES)
    kept = min(job.tokens * job.vocab_rows * job.element, job.kept_logit_bytes)
    widest = kernels.LOSS_CHUNK_ON_A_GPU if job.cluster.has_gpus else kernels.LOSS_CHUNK_ON_A_CPU
    # One chunk's logits and gradient, which are widened to fp32 on the way unless compiled.
    chunk = (
        job.tokens * min(widest, job.vocab_rows) * (2 * job.element + 8 * ("loss" not in job.paths))
    )
    # The final norm's input, the scored positions' copy, and their gradient in fp32.
    return kept + chunk + job.hidden_bytes * (2 + 4 / job.element)


def _gloo_copies(job: Job, whole: float) -> float:
    """Count the bytes of the buckets that gloo copies to reduce-scatter them."""
    in_flight = {
        "none": 0,
        "optimizer": BUCKET_PARAMETERS if job.layout.dp_cp > 1 else whole,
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
    framework, layer, widened = job.framework, _layer_bytes(job), job.widths[2]
    is_banded = job.layout.cp > 1 and job.seq_length > BAND
    at_once = job.scores * (BAND / job.seq_length if is_banded else 1)
    scores = at_once * (job.element + framework.dropout * (1 + job.element))

    if job.recompute == "full":
        kept = 0 if framework.offloads_checkpoints else job.hidden_bytes / job.sequence_shards
        recomputed = layer + scores
    elif job.recompute == "selective" or is_banded:
        kept, recomputed = layer, scores
    else:
        kept, recomputed = layer + scores, 0
    widest_gradients = 2 * job.element * max(widened * job.tokens, at_once)
    return kept * _layers_in_flight(job, stage), recomputed + widest_gradients + job.hidden_bytes


def _layer_bytes(job: Job) -> float:
    """Count what one layer keeps for its backward pass, apart from attention scores."""
    qkv, attended, widened, ffn = job.widths
    masks = job.framework.dropout * 2 / job.element  # two of one byte an element
    # Each of the two norms has its input and its output kept.
    hidden = (4 + masks) * job.hidden_bytes / job.sequence_shards
    if job.shape.normalization == "RMSNorm" and not job.cluster.has_gpus:
        hidden += 2 * job.tokens * job.shape.hidden_size * 4 / job.sequence_shards  # unfused there
    keeps_activation = "activation" in job.paths or not job.is_ours
    width = qkv + attended + _attention_copies(job) + widened + keeps_activation * ffn
    return hidden + width * job.tokens * job.element


def _attention_copies(job: Job) -> float:
    """Count the width that attention keeps beside the QKV matmul's output and its own."""
    shape, (qkv, attended, *_) = job.shape, job.widths
    keys = (qkv - attended) / 2
    is_rotary = shape.position_embedding_type == "rope"
    width = is_rotary * 2 * shape.kv_channels  # the sines and cosines
    width += shape.qk_layernorm * (attended + keys)
    if job.layout.cp > 1:
        return width + shape.qk_layernorm * qkv + _exchanged_copies(job, keys, attended)
    if keys < attended and job.chosen_kernel not in ("triton", "tiled"):
        return width + 3 * attended - qkv  # keys and values are repeated for each query head
    # The values hold on to the matmul's whole output, beside rotated or regrouped copies.
    return width + (attended + keys if is_rotary else attended * (keys < attended))


def _exchanged_copies(job: Job, keys: float, attended: float) -> float:
    """Count what the all-to-alls add: a second output, and keys and values for several ranks."""
    groups = job.shape.num_query_groups // job.layout.tp
    sent = keys * math.lcm(groups, job.layout.cp) / groups
    width = attended + 2 * (sent - keys)
    if job.keeps_scores:  # its bands share the keys and values in fp32
        return width + 2 * sent * 4 / job.element
    return width + 2 * attended * (sent < attended and job.chosen_kernel == "flex")


def _layers_in_flight(job: Job, stage: PipelineStage) -> float:
    """Count the layer forward passes that the 1F1B schedule runs ahead of their backward."""
    pp, chunks = job.layout.pp, job.layout.chunks
    later = pp - 1 - stage.position
    ahead = later + 1 if chunks == 1 else 2 * later + (chunks - 1) * pp + 1
    return min(ahead, job.layout.micro_batches * chunks) * stage.layers / chunks

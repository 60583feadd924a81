"""Count the bytes that forward passes keep for backward passes, on one rank."""

from __future__ import annotations

import math
from typing import NamedTuple

from megatron_ext.config.architectures import Share, Stack
from megatron_ext.planner.job import Job, PipelineStage

LOSS_CHUNK_ON_A_CPU, LOSS_CHUNK_ON_A_GPU = 2048, 8192  # rows of the vocabulary at a time
LOSS_CHUNK_TOKENS = 8192  # with fewer in a micro-batch, a GPU's compiled chunks are wider
LOGIT_COPY_BYTES = 6  # other frameworks keep an fp32 copy of each logit, and its gradient


class LayerBytes(NamedTuple):
    kept: float  # until its backward pass
    recomputed: float  # during it


def layer_bytes(job: Job, shares: tuple[Share, ...]) -> list[LayerBytes]:
    """Count one layer of each stack, where the stacks have these shares of a micro-batch."""
    stacks = enumerate(job.shape.stacks)
    return [_layer(job, stack, shares[index], shares[index - 1]) for index, stack in stacks]


def activation_bytes(
    job: Job, stage: PipelineStage, layers: list[LayerBytes]
) -> tuple[float, float]:
    """Count the bytes kept by forward passes, and those added by one layer's backward pass."""
    kinds = [(count, layer) for count, layer in zip(stage.by_stack, layers, strict=True) if count]
    pp, chunks, ahead = job.layout.pp, job.layout.chunks, _chunks_in_flight(job, stage)
    kept = ahead * sum(count * layer.kept for count, layer in kinds) / chunks
    if len(kinds) > 1 and chunks > 1:  # each chunk is in flight PP times, and any one more often
        fullest = max(layer.kept for _, layer in kinds) * stage.layers / chunks
        kept = min(
            ahead * fullest, kept / ahead * pp * chunks + max(0, ahead - pp * chunks) * fullest
        )
    if pp > 1 and job.is_ours and (job.layout.sharding == "full" or job.shape.facts.divides_rows):
        # This is what was sent on, or passes through.
        kept += ahead * job.hidden_bytes / job.sequence_shards
    # A band's backward pass holds its probabilities, their gradient and that of the scores.
    widest = max(2 * job.widths[2] * job.tokens, 2 * job.scores, 3 * job.band_scores)
    widest_gradients = widest * job.element
    recomputed = max((layer.recomputed for _, layer in kinds), default=0)
    return kept, recomputed + widest_gradients + job.hidden_bytes


def graph_bytes(job: Job, stage: PipelineStage, layers: list[LayerBytes]) -> tuple[float, float]:
    """Count the bytes that CUDA graphs hold for good, and the activations outside them."""
    kept, working = activation_bytes(job, stage, layers)
    hidden = job.hidden_bytes / job.sequence_shards
    if job.recompute == "full":  # all graphs share one pool
        return working + 2 * hidden, kept
    slots = sum(job.layout.in_flight(stage.position))
    per_chunk = stage.layers / job.layout.chunks
    graphs = slots * min(job.layout.graph_segments, per_chunk)
    # A forward graph also holds on to what one of its layers has freed.
    freed = job.scores * job.element + layers[0].recomputed + job.hidden_bytes + 2 * hidden
    return slots * per_chunk * layers[0].kept + graphs * freed + working, (slots + 1) * hidden


def validation_bytes(job: Job) -> float:
    """Count the bytes of one layer's forward pass without gradients."""
    widest = max(sum(job.widths[2:]) * job.tokens, 2 * job.scores + job.widths[0] * job.tokens)
    return widest * job.element + 3 * job.hidden_bytes


def logit_bytes(job: Job, share: Share) -> float:
    """Count the loss's bytes. All positions count: some micro-batch has only short prefixes."""
    tokens, rows = job.tokens * share.tokens, job.vocab_rows
    if not job.is_ours:
        return tokens * rows * (job.element + LOGIT_COPY_BYTES)
    kept = min(tokens * rows * job.element, job.kept_logit_bytes)
    widest = LOSS_CHUNK_ON_A_GPU * max(1, ("loss" in job.paths) * LOSS_CHUNK_TOKENS // job.tokens)
    widest = widest if job.cluster.has_gpus else LOSS_CHUNK_ON_A_CPU
    # One chunk's logits and gradient, which are widened to fp32 on the way unless compiled.
    widened = 4 if job.cluster.has_gpus else 8  # a CPU first converts the logits in a copy
    copies = 1 if rows <= widest and job.cluster.has_gpus else 2  # a lone chunk's logits are kept
    chunk = min(widest, rows) * (copies * job.element + (0 if "loss" in job.paths else widened))
    # The final norm's input, the scored positions' copy, and their gradient in fp32.
    return kept + tokens * (chunk + job.shape.hidden_size * (2 * job.element + 4))


def _layer(job: Job, stack: Stack, own: Share, before: Share) -> LayerBytes:
    """Count one layer of a stack. A cross-attention reads the share of the stack `before`."""
    _, _, widened, ffn = job.widths
    # Uncompiled, our layer computes the activation again, but keeps an intermediate result of it.
    has_intermediate = job.shape.is_gated or job.shape.squared_relu or job.shape.relu
    keeps_activation = "activation" in job.paths or has_intermediate or not job.is_ours
    attended = [own, before] if stack.has_cross_attention else [own]
    width = widened + (ffn if keeps_activation else 0) + stack.extra_activations / job.layout.tp
    whole = own.tokens * (1 + len(attended)) * _norm(job)
    whole += own.tokens * width * job.tokens * job.element
    scores = 0.0
    for keys in attended:
        whole += _attention_width(job, own, keys) * job.tokens * job.element
        scores += job.scores * own.padded * keys.padded
    scores *= 2 * job.element + 1 if job.keeps_dropout_masks else job.element
    if job.kernel_facts.keeps_fp32_scores:
        scores *= 8 / job.element  # in fp32, before and after its mask
    if job.recompute == "full":
        inputs = own.tokens * job.hidden_bytes / job.sequence_shards
        return LayerBytes(0 if job.framework.offloads_checkpoints else inputs, whole + scores)
    if job.recompute == "selective" or job.is_banded:
        return LayerBytes(whole, scores)
    return LayerBytes(whole + scores, 0)


def _norm(job: Job) -> float:
    """Count a norm's input and output, and the one-byte mask of its branch's dropout."""
    is_unfused = job.shape.normalization == "RMSNorm" and not job.cluster.has_gpus
    each = 2 * job.element + (1 if job.keeps_dropout_masks else 0) + (4 if is_unfused else 0)
    return each * job.tokens * job.shape.hidden_size / job.sequence_shards


def _attention_width(job: Job, queries: Share, keys: Share) -> float:
    """Count the elements that an attention keeps for each token, apart from its scores."""
    shape, layout, (qkv, q, *_) = job.shape, job.layout, job.widths
    kv, kernel = qkv - q, job.kernel_facts
    is_rotary = shape.position_embedding_type == "rope"
    is_padded = not kernel.reads_streams and shape.facts.divides_rows
    angles = 2 * shape.kv_channels if is_rotary else 0  # sines and cosines
    width = queries.tokens * (q + angles)  # with the output
    if shape.qk_layernorm:  # the norms' inputs, which outlive an all-to-all
        width += queries.tokens * q * (2 if layout.cp > 1 else 1) + keys.tokens * kv
    is_repeated = kv < 2 * q and kernel.repeats_keys and not job.is_banded
    if is_repeated:
        kv = 2 * q  # a key and a value for each query head
    elif layout.cp > 1:
        heads = math.lcm(shape.num_query_groups // layout.tp, layout.cp)
        kv = 2 * heads * shape.kv_channels * (1 + 4 / job.element if job.is_banded else 1)
    if is_padded or layout.cp > 1:  # the kernel gets copies, and a fused one keeps its output
        return width + queries.padded * q * (1 if job.keeps_scores else 2) + keys.padded * kv
    width += queries.tokens * q + keys.tokens * kv
    if is_repeated:
        return width
    # The values hold on to the matmul's whole output, beside rotated or regrouped copies.
    regrouped = q if kv < 2 * q else 0
    return width + queries.tokens * (q + kv / 2 if is_rotary else regrouped)


def _chunks_in_flight(job: Job, stage: PipelineStage) -> float:
    """Count the chunks' forward passes that the 1F1B schedule runs ahead of their backward."""
    pp, chunks = job.layout.pp, job.layout.chunks
    later = pp - 1 - stage.position
    ahead = later + 1 if chunks == 1 else 2 * later + (chunks - 1) * pp + 1
    return min(ahead, job.layout.micro_batches * chunks)

"""Count the bytes that forward passes keep for backward passes, on one rank."""

from __future__ import annotations

import math
from typing import NamedTuple

from megatron_ext.planner.job import Job, PipelineStage

LOSS_CHUNK_ON_A_CPU, LOSS_CHUNK_ON_A_GPU = 2048, 8192  # rows of the vocabulary at a time
LOGIT_COPY_BYTES = 6  # other frameworks keep an fp32 copy of each logit, and its gradient


class Part(NamedTuple):
    """The share of a micro-batch's positions that a stack of layers has."""

    tokens: float
    padded: float  # with each row padded to the longest, as most kernels take them


class LayerBytes(NamedTuple):
    kept: float  # until its backward pass
    recomputed: float  # during it


WHOLE, NOTHING = Part(1, 1), Part(0, 0)


def divisions(job: Job) -> list[tuple[Part, Part]]:
    """List the extreme ways to divide a micro-batch between an encoder and its decoder.

    A long run meets them all. A lone decoder has the whole of it.
    """
    if not job.shape.encoder_num_layers:
        return [(WHOLE, WHOLE)]
    row = 1 / job.layout.micro_batch_size
    few, most = Part(row, 1), Part(1 - row, 1)
    return [(WHOLE, NOTHING), (NOTHING, WHOLE), *[(few, most), (most, few)] * (row < 1)]


def activation_bytes(
    job: Job, stage: PipelineStage, encoder: Part, decoder: Part
) -> tuple[float, float]:
    """Count the bytes kept by forward passes, and those added by one layer's backward pass."""
    kinds = []
    if plain := stage.layers - stage.cross_layers:
        kinds.append((plain, _layer(job, encoder, None)))
    if stage.cross_layers:
        kinds.append((stage.cross_layers, _layer(job, decoder, encoder)))
    pp, chunks, ahead = job.layout.pp, job.layout.chunks, _chunks_in_flight(job, stage)
    kept = ahead * sum(count * layer.kept for count, layer in kinds) / chunks
    if len(kinds) > 1 and chunks > 1:  # each chunk is in flight PP times, and any one more often
        fullest = max(layer.kept for _, layer in kinds) * stage.layers / chunks
        kept = min(
            ahead * fullest, kept / ahead * pp * chunks + max(0, ahead - pp * chunks) * fullest
        )
    if pp > 1 and job.is_ours and (job.layout.sharding == "full" or job.shape.encoder_num_layers):
        kept += (
            ahead * job.hidden_bytes / job.sequence_shards
        )  # what was sent on, or passes through
    widest_gradients = 2 * job.element * max(job.widths[2] * job.tokens, job.scores)
    recomputed = max((layer.recomputed for _, layer in kinds), default=0)
    return kept, recomputed + widest_gradients + job.hidden_bytes


def logit_bytes(job: Job, decoder: Part) -> float:
    """Count the loss's bytes. All positions count: some micro-batch has only short prefixes."""
    tokens, rows = job.tokens * decoder.tokens, job.vocab_rows
    if not job.is_ours:
        return tokens * rows * (job.element + LOGIT_COPY_BYTES)
    kept = min(tokens * rows * job.element, job.kept_logit_bytes)
    widest = LOSS_CHUNK_ON_A_GPU if job.cluster.has_gpus else LOSS_CHUNK_ON_A_CPU
    # One chunk's logits and gradient, which are widened to fp32 on the way unless compiled.
    chunk = min(widest, rows) * (2 * job.element + 8 * ("loss" not in job.paths))
    # The final norm's input, the scored positions' copy, and their gradient in fp32.
    return kept + tokens * (chunk + job.shape.hidden_size * (2 * job.element + 4))


def _layer(job: Job, own: Part, context: Part | None) -> LayerBytes:
    """Count one layer. With a `context` it has a cross-attention to that."""
    _, _, widened, ffn = job.widths
    # Uncompiled, our layer computes the activation again, but keeps an intermediate result of it.
    has_intermediate = job.shape.is_gated or job.shape.squared_relu or job.shape.relu
    keeps_activation = "activation" in job.paths or has_intermediate or not job.is_ours
    whole = own.tokens * (3 if context else 2) * _norm(job)
    whole += own.tokens * (widened + keeps_activation * ffn) * job.tokens * job.element
    scores = 0.0
    for keys in [own, context] if context else [own]:
        whole += _attention_width(job, own, keys) * job.tokens * job.element
        scores += job.scores * own.padded * keys.padded
    scores *= job.element + job.keeps_dropout_masks * (1 + job.element)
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
    each = 2 * job.element + job.keeps_dropout_masks + 4 * is_unfused
    return each * job.tokens * job.shape.hidden_size / job.sequence_shards


def _attention_width(job: Job, queries: Part, keys: Part) -> float:
    """Count the elements that an attention keeps for each token, apart from its scores."""
    shape, layout, (qkv, q, *_) = job.shape, job.layout, job.widths
    kv, kernel = qkv - q, job.kernel_facts
    is_rotary = shape.position_embedding_type == "rope"
    is_padded = bool(shape.encoder_num_layers) and not kernel.reads_streams
    width = queries.tokens * (q + is_rotary * 2 * shape.kv_channels)  # the output; sines, cosines
    if shape.qk_layernorm:  # the norms' inputs, which outlive an all-to-all
        width += queries.tokens * q * (1 + (layout.cp > 1)) + keys.tokens * kv
    is_repeated = kv < 2 * q and kernel.repeats_keys and not job.is_banded
    if is_repeated:
        kv = 2 * q  # a key and a value for each query head
    elif layout.cp > 1:
        heads = math.lcm(shape.num_query_groups // layout.tp, layout.cp)
        kv = 2 * heads * shape.kv_channels * (1 + job.is_banded * 4 / job.element)
    if is_padded or layout.cp > 1:  # the kernel gets copies, and a fused one keeps its output
        return width + queries.padded * q * (2 - job.keeps_scores) + keys.padded * kv
    width += queries.tokens * q + keys.tokens * kv
    if is_repeated:
        return width
    # The values hold on to the matmul's whole output, beside rotated or regrouped copies.
    return width + queries.tokens * (q + kv / 2 if is_rotary else q * (kv < 2 * q))


def _chunks_in_flight(job: Job, stage: PipelineStage) -> float:
    """Count the chunks' forward passes that the 1F1B schedule runs ahead of their backward."""
    pp, chunks = job.layout.pp, job.layout.chunks
    later = pp - 1 - stage.position
    ahead = later + 1 if chunks == 1 else 2 * later + (chunks - 1) * pp + 1
    return min(ahead, job.layout.micro_batches * chunks)

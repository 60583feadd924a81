"""Predict the time of a training step, along the slowest pipeline stage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from megatron_ext.config.architectures import Stack, Work
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.planner.hardware import BYTES_PER_GBIT
from megatron_ext.planner.job import Job, PipelineStage
from megatron_ext.planner.memory import has_graphs

LAUNCH_SECONDS = 4e-4  # another framework's time to issue one pass through a layer
LINK_LATENCY, NETWORK_LATENCY = 3e-6, 1e-5  # seconds for each hop of a ring
HOST_BYTES_PER_SECOND = 6e9  # to pageable memory over a PCIe link that two GPUs share
MISALIGNED = 1.25  # BLOOM's authors got 20% less at a width of 14400 than at 13824
WITHOUT_TENSOR_CORES = 3
FP8_SPEEDUP = 1.46  # of the layers' matmuls with their casts, in a trial on an H100
RECOMPUTATION_SHARE = 0.2  # of the host's time for a recomputed layer: an estimate
# On an H200: our `triton` kernel against matmuls of its sizes, and `tiled` against `softmax`.
TRITON_SLOWDOWN, TILED_SLOWDOWN = 1.2, 1.3


class StepTime(NamedTuple):
    """A step's seconds by cause. All but the last add up to the step."""

    products: float  # matmuls; the name is a JSON key
    memory_bound: float
    host: float  # the device waits for Python
    tensor_parallel: float
    context_parallel: float
    pipeline_bubble: float
    pipeline_transfers: float
    data_parallel: float
    update: float
    data_parallel_hidden: float  # behind compute

    @property
    def seconds(self) -> float:
        return sum(self[:-1])


class MicroBatchTime(NamedTuple):
    """Seconds for one micro-batch, forward and backward."""

    matmuls: float
    memory_bound: float
    host: float
    tensor_parallel: float
    context_parallel: float


def step_time(job: Job) -> StepTime:
    layout, stages = job.layout, job.stages
    times = (*_layers(job), _head(job))

    def work(stage: PipelineStage) -> MicroBatchTime:
        counts = (*stage.by_stack, stage.has_head)
        return MicroBatchTime(*(math.sumprod(counts, each) for each in zip(*times, strict=True)))

    slowest = max(map(work, stages), key=sum)
    count = layout.micro_batches
    # One micro-batch passes through all the other stages while the slowest one waits.
    everywhere = _all_layers(job, times[:-1]) + sum(times[-1])
    bubble = max(0.0, everywhere - sum(slowest)) / layout.chunks
    fullest = max(stages, key=job.parameters)
    parameters, learned = job.parameters(fullest), job.learned_share(fullest)
    exposed, hidden = _data_parallel(job, parameters, learned, sum(slowest))
    updated = learned * (parameters if layout.sharding == "none" else parameters / layout.dp_cp)
    return StepTime(
        count * slowest.matmuls,
        count * slowest.memory_bound,
        count * slowest.host,
        count * slowest.tensor_parallel,
        count * slowest.context_parallel,
        bubble,
        _pipeline_transfers(job),
        exposed,
        _update(job, updated, max(stage.layers for stage in stages)),
        hidden,
    )


def _update(job: Job, parameters: float, layers: int) -> float:
    """Time the optimizer: its passes over the parameters, its matmuls and its all-to-alls."""
    optimizer, layout = find_optimizer(job.optimizer), job.layout
    work = optimizer.update_work(job.shape, layers, layout)
    seconds = _streaming(job, parameters * optimizer.update_bytes)
    seconds += sum(count * _matmul(job, *sizes) for count, *sizes in work.matmuls)
    if sent := work.sent_values * job.element:
        seconds += _ring(job, sent, layout.dp_cp, _strides(job)[1])
        seconds += _ring(job, sent / layout.dp_cp, layout.tp, stride=1)
    return seconds


def speed_limit(job: Job) -> float:
    """Bound the tokens a second of this job, and of any smaller micro-batch, from above."""
    layout = job.layout
    return layout.dp_cp * layout.pp * job.tokens / _all_layers(job, _layers(job))


def _all_layers(job: Job, times: Sequence[MicroBatchTime]) -> float:
    """Time all layers of the model, from the `times` of one layer of each stack."""
    seconds = 0.0
    for stack, time in zip(job.shape.stacks, times, strict=True):
        seconds += stack.layers * sum(time)
    return seconds


def _matmul(job: Job, m: float, n: float, k: float) -> float:
    gpu = job.cluster.gpu
    peak = 1e12 * (gpu.fp32_tflops if job.dtype == "fp32" else gpu.tflops)
    short_sides = gpu.half_rate_size * (1 / m + 1 / n + 1 / k)
    return 2 * m * n * k * (1 + short_sides) / (peak * gpu.matmul_share) * gpu.slowdown


def _streaming(job: Job, size: float) -> float:
    gpu = job.cluster.gpu
    return size / (1e9 * gpu.memory_gb_per_second * gpu.memory_share) * gpu.slowdown


def _layers(job: Job) -> list[MicroBatchTime]:
    """Time one layer of each stack."""
    shape, rows = job.shape, job.layout.micro_batch_size
    works = shape.facts.mean_work(shape, rows, job.kernel_facts.reads_streams)
    return [_layer(job, stack, work) for stack, work in zip(shape.stacks, works, strict=True)]


def _layer(job: Job, stack: Stack, work: Work) -> MicroBatchTime:
    """Time one layer. Backward counts as two forward passes, and recomputation as one more."""
    shape, framework, layout, (share, pairs) = job.shape, job.framework, job.layout, work
    passes = 4 if job.recompute == "full" else 3
    attention_passes = 3 if job.recompute == "none" else 4
    branches, widths = 2, list(job.widths)
    if stack.has_cross_attention:
        branches, widths = 3, [*widths, *job.widths[:2]]
    if stack.extra_weights:
        widths.append(stack.extra_weights / shape.hidden_size / layout.tp)
    dense = sum(_matmul(job, share * job.tokens, shape.hidden_size, width) for width in widths)
    if any(width % job.cluster.gpu.alignment for width in widths):
        dense *= MISALIGNED
    dense /= FP8_SPEEDUP if job.fp8 else 1
    attention, softmax = _attention(job, attention_passes + job.is_banded)
    if job.adapter_rank:  # a frozen weight needs no gradient
        dense *= (passes - 1) / passes
    matmuls, size = passes * dense + pairs * attention, share * branches / 2
    streaming = pairs * softmax + _streaming(job, _element_wise_bytes(job, passes * size))
    host = _host(job, matmuls + streaming, (passes + attention_passes) * branches / 4)
    if framework.offloads_checkpoints and job.recompute == "full":
        streaming += 2 * job.hidden_bytes / layout.tp / HOST_BYTES_PER_SECOND

    # Two all-reduces in each direction, each twice around the ring.
    rings: float = 4 * (passes - 1) + (2 if layout.sequence_parallel else 0)
    if framework.overlaps_tensor_parallel:
        rings *= 1 - job.cluster.network.overlap
    reduced = rings * _ring(job, size * job.hidden_bytes, layout.tp, stride=1)
    # An all-to-all of Q, K and V and one of the output, in each direction.
    traded = sum(job.widths[:2]) * job.tokens * job.element
    exchanged = (attention_passes - 1) * _ring(job, traded, layout.cp, stride=layout.tp)
    return MicroBatchTime(matmuls, streaming, host, reduced, exchanged)


def _attention(job: Job, passes: int) -> tuple[float, float]:
    """Time one layer's attention: its matmuls, and its softmax and dropout."""
    shape, layout, length = job.shape, job.layout, job.positions
    heads = layout.micro_batch_size * shape.num_attention_heads / (layout.tp * layout.cp)
    matmuls = 2 * heads * _matmul(job, length, length, shape.kv_channels)
    if shape.kv_channels % 8:
        matmuls *= WITHOUT_TENSOR_CORES
    is_tiled = job.chosen_kernel == "tiled" and job.cluster.has_gpus
    if not (job.keeps_scores or is_tiled):  # its backward pass computes the scores again
        slowdown = TRITON_SLOWDOWN if job.is_ours else 1
        return matmuls * job.visible_share * (passes + 0.5) * slowdown, 0.0
    moved = heads * length**2 * job.element * (4.5 if job.keeps_dropout_masks else 2)
    scale = passes * (TILED_SLOWDOWN if is_tiled else 1)
    return scale * matmuls, scale * _streaming(job, moved)


def _element_wise_bytes(job: Job, passes: float) -> float:
    """Count the bytes that a layer reads and writes outside its matmuls and attention."""
    qkv, attended, widened, ffn = job.widths
    width = widened + ffn  # the activation
    if "activation" not in job.paths and job.shape.is_gated:
        width += 2 * ffn
    if job.keeps_scores or not job.is_ours:  # copies into the layout of a batched matmul, and back
        width += 2 * qkv + 2 * attended
    if job.shape.position_embedding_type == "rope":
        width += (qkv + attended) * (1 if "rotary" in job.paths else 5)
    norms = (9 if "norm" in job.paths else 11) * job.hidden_bytes / job.sequence_shards
    fresh = 0 if "weight-gradients" in job.paths else job.element
    accumulated = job.layer_parameters * (fresh + 2 * job.state.gradient)
    return passes * (norms + width * job.tokens * job.element) + accumulated


def _host(job: Job, device_seconds: float, passes: float) -> float:
    """Time what the device spends waiting for the host, in one layer."""
    if not job.is_ours:
        return max(0.0, passes * LAUNCH_SECONDS - device_seconds)
    # A layer mixes long kernels with short ones, so neither side hides wholly behind the other.
    issuing = job.cluster.host_seconds * passes / 3
    if has_graphs(job):  # only Megatron's recomputation is left, outside the graphs
        issuing *= RECOMPUTATION_SHARE if job.recompute == "full" else 0
    return math.hypot(device_seconds, issuing) - device_seconds


def _head(job: Job) -> MicroBatchTime:
    # Prefixes come first, so the last context-parallel rank has the most targets.
    scored = job.tokens * (1 - (1 - job.scored_share) / job.layout.cp)
    logit_bytes = scored * job.vocab_rows * job.element
    recomputed = max(0.0, 1 - job.kept_logit_bytes / max(1, logit_bytes))
    passes = 3 + recomputed if job.is_ours else 3
    matmuls = passes * _matmul(job, scored, job.vocab_rows, job.shape.hidden_size)
    # Three passes over the logits if compiled, and otherwise ten over an fp32 copy.
    moved = 3 * logit_bytes if "loss" in job.paths else 40 * scored * job.vocab_rows
    reduced = 2 * _ring(job, job.hidden_bytes, job.layout.tp, stride=1)
    return MicroBatchTime(matmuls, _streaming(job, moved), 0.0, reduced, 0.0)


def _strides(job: Job) -> tuple[int, int]:
    """Return the rank strides of a pipeline group and of a data-parallel group."""
    layout = job.layout
    if job.framework.pipeline_before_data:
        return layout.tp * layout.cp, layout.tp * (layout.pp if layout.dp > 1 else 1)
    return layout.tp * layout.dp, layout.tp


def _stays_in_node(job: Job, ranks: int, stride: int) -> bool:
    return job.nodes == 1 or job.cluster.gpus_per_node % (ranks * stride) == 0


def _ring(job: Job, size: float, ranks: int, stride: int, one_adapter: bool = False) -> float:
    """Time an all-gather or reduce-scatter of `size` bytes that every group runs at once."""
    cluster = job.cluster
    gbit, latency = cluster.gpu.link_gbit, LINK_LATENCY
    if not _stays_in_node(job, ranks, stride):
        groups = min(stride, cluster.gpus_per_node)  # that share a node's network
        if one_adapter:
            groups = max(groups, cluster.network.adapters)
        gbit, latency = min(gbit, cluster.network.gbit_at(job.nodes) / groups), NETWORK_LATENCY
    return (ranks - 1) * (size / ranks / (gbit * BYTES_PER_GBIT) + latency)


def _pipeline_transfers(job: Job) -> float:
    layout, cluster = job.layout, job.cluster
    if layout.pp == 1:
        return 0.0
    stride = _strides(job)[0]
    gbit = cluster.gpu.link_gbit
    if not _stays_in_node(job, layout.pp, stride):
        # Stages are neighbours, so the size of the job does not slow their transfers.
        rate = cluster.network.gbit * cluster.network.point_to_point_share
        gbit = min(gbit, rate / min(stride, cluster.gpus_per_node))
    shards = layout.tp if job.framework.splits_transfers else job.sequence_shards
    hop = job.hidden_bytes / shards / (gbit * BYTES_PER_GBIT) + NETWORK_LATENCY
    hops = 2 * (layout.micro_batches * layout.chunks + layout.pp - 2)
    tied = 0.0
    if not job.shape.untie_embeddings_and_output_weights:
        embedding: float = job.vocab_rows * job.shape.hidden_size * job.state.reduced
        embedding /= layout.dp_cp if layout.sharding == "full" else 1
        tied = 2 * _ring(job, embedding, 2, stride * (layout.pp - 1))
    return hops * hop + tied


def _data_parallel(
    job: Job, parameters: float, learned_share: float, micro_batch_seconds: float
) -> tuple[float, float]:
    """Time data-parallel traffic: the exposed seconds, and those overlapped with compute."""
    layout, framework = job.layout, job.framework
    stride, reduced = _strides(job)[1], job.state.reduced
    if layout.sharding == "full":
        # For every micro-batch, each layer is gathered twice and its gradient is scattered.
        repeats, layers = layout.micro_batches, -(-job.shape.num_layers // layout.pp)
        size = parameters / layers * (2 * job.element + learned_share * reduced) / 3
        traffic = 3 * layers * _ring(job, size, layout.dp_cp, stride, framework.gathers_by_tensor)
    else:
        returned = reduced if layout.sharding == "none" else job.element
        repeats, learned = 1, learned_share * parameters
        traffic = sum(_ring(job, learned * n, layout.dp_cp, stride) for n in (reduced, returned))
    tries = layout.sharding == "full" or framework.overlaps_gradients
    hidden = job.cluster.network.overlap * min(traffic, micro_batch_seconds) if tries else 0.0
    return repeats * (traffic - hidden), repeats * hidden

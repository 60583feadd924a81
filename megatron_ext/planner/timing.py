"""Predict the time of a training step, along the slowest pipeline stage."""

from __future__ import annotations

from typing import NamedTuple

from megatron_ext.planner.hardware import BYTES_PER_GBIT
from megatron_ext.planner.job import Job, PipelineStage

LAUNCH_SECONDS = 4e-4  # Python's time to issue one pass through a layer
LINK_LATENCY, NETWORK_LATENCY = 3e-6, 1e-5  # seconds for each hop of a ring
HOST_BYTES_PER_SECOND = 6e9  # to pageable memory over a PCIe link that two GPUs share
MISALIGNED = 1.25  # BLOOM's authors got 20% less at a width of 14400 than at 13824
WITHOUT_TENSOR_CORES = 3
UPDATE_BYTES = 60  # read or written for each parameter by unscaling, clipping and Adam


class StepTime(NamedTuple):
    """A step's seconds by cause. All but the last add up to the step."""

    products: float  # matmuls; the name is a JSON key
    memory_bound: float
    tensor_parallel: float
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
    tensor_parallel: float


def step_time(job: Job) -> StepTime:
    layout, stages = job.layout, job.stages
    layer, head = _layer(job), _head(job)

    def work(stage: PipelineStage) -> MicroBatchTime:
        pairs = zip(layer, head, strict=True)
        return MicroBatchTime(*(stage.layers * a + stage.has_head * b for a, b in pairs))

    slowest = max(map(work, stages), key=sum)
    count = layout.micro_batches
    # One micro-batch passes through all the other stages while the slowest one waits.
    everywhere = job.shape.num_layers * sum(layer) + sum(head)
    bubble = max(0.0, everywhere - sum(slowest)) / layout.chunks
    fullest = max(map(job.parameters, stages))
    exposed, hidden = _data_parallel(job, fullest, sum(slowest))
    updated = fullest if layout.sharding == "none" else fullest / layout.dp
    return StepTime(
        count * slowest.matmuls,
        count * slowest.memory_bound,
        count * slowest.tensor_parallel,
        bubble,
        _pipeline_transfers(job),
        exposed,
        _streaming(job, updated * UPDATE_BYTES),
        hidden,
    )


def speed_limit(job: Job) -> float:
    """Bound the tokens a second of this job, and of any smaller micro-batch, from above."""
    layout = job.layout
    return layout.dp * layout.pp * job.tokens / (job.shape.num_layers * sum(_layer(job)))


def _matmul(job: Job, m: float, n: float, k: float) -> float:
    gpu = job.cluster.gpu
    peak = 1e12 * (gpu.fp32_tflops if job.dtype == "fp32" else gpu.tflops)
    short_sides = gpu.half_rate_size * (1 / m + 1 / n + 1 / k)
    return 2 * m * n * k * (1 + short_sides) / (peak * gpu.matmul_share) * gpu.slowdown


def _streaming(job: Job, size: float) -> float:
    gpu = job.cluster.gpu
    return size / (1e9 * gpu.memory_gb_per_second * gpu.memory_share) * gpu.slowdown


def _layer(job: Job) -> MicroBatchTime:
    """Time one layer. Backward counts as two forward passes, and recomputation as one more."""
    shape, framework, tp = job.shape, job.framework, job.layout.tp
    passes = 3 + (job.recompute == "full")
    attention_passes = 3 + (job.recompute != "none")
    dense = sum(_matmul(job, job.tokens, shape.hidden_size, width) for width in job.widths)
    if any(width % job.cluster.gpu.alignment for width in job.widths):
        dense *= MISALIGNED
    heads = job.layout.micro_batch_size * shape.num_attention_heads / tp
    attention = 2 * heads * _matmul(job, job.seq_length, job.seq_length, shape.kv_channels)
    if shape.kv_channels % 8:
        attention *= WITHOUT_TENSOR_CORES
    if job.fused_attention:  # its backward pass computes the scores again
        attention *= framework.visible_share * (1 + 0.5 / attention_passes)
    matmuls = passes * dense + attention_passes * attention

    # Elements read and written by norms and residual sums, by copies of Q, K and V and the
    # activation, and by the softmax and dropout.
    qkv, attended, widened, ffn = job.widths
    moved = 11 * job.hidden_bytes / job.sequence_shards
    moved += (2 * qkv + 2 * attended + widened + ffn) * job.tokens * job.element
    scores = job.scores * job.element * (2 + 2.5 * framework.dropout)
    accumulated = job.layer_parameters * (job.element + 2 * job.state.gradient)
    streaming = _streaming(job, passes * moved + attention_passes * scores + accumulated)
    streaming = max(streaming, (passes + attention_passes) / 2 * LAUNCH_SECONDS - matmuls)
    if framework.offloads_checkpoints and job.recompute == "full":
        streaming += 2 * job.hidden_bytes / tp / HOST_BYTES_PER_SECOND

    # Two all-reduces in each direction, each twice around the ring.
    rings: float = 4 * (passes - 1) + 2 * job.layout.sequence_parallel
    if framework.overlaps_tensor_parallel:
        rings *= 1 - job.cluster.network.overlap
    return MicroBatchTime(matmuls, streaming, rings * _ring(job, job.hidden_bytes, tp, stride=1))


def _head(job: Job) -> MicroBatchTime:
    scored = job.tokens * job.framework.scored_share
    matmuls = 3 * _matmul(job, scored, job.vocab_rows, job.shape.hidden_size)
    softmax = _streaming(job, 40 * scored * job.vocab_rows)  # ten passes over fp32 logits
    return MicroBatchTime(
        matmuls, softmax, 2 * _ring(job, job.hidden_bytes, job.layout.tp, stride=1)
    )


def _strides(job: Job) -> tuple[int, int]:
    """Return the rank strides of a pipeline group and of a data-parallel group."""
    layout = job.layout
    if job.framework.pipeline_before_data:
        return layout.tp, layout.tp * layout.pp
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
        embedding /= layout.dp if layout.sharding == "full" else 1
        tied = 2 * _ring(job, embedding, 2, stride * (layout.pp - 1))
    return hops * hop + tied


def _data_parallel(job: Job, parameters: float, micro_batch_seconds: float) -> tuple[float, float]:
    """Time data-parallel traffic: the exposed seconds, and those overlapped with compute."""
    layout, framework = job.layout, job.framework
    stride, reduced = _strides(job)[1], job.state.reduced
    if layout.sharding == "full":
        # For every micro-batch, each layer is gathered twice and its gradient is scattered.
        repeats, layers = layout.micro_batches, -(-job.shape.num_layers // layout.pp)
        size = parameters / layers * (2 * job.element + reduced) / 3
        traffic = 3 * layers * _ring(job, size, layout.dp, stride, framework.gathers_by_tensor)
    else:
        returned = reduced if layout.sharding == "none" else job.element
        repeats = 1
        traffic = sum(_ring(job, parameters * n, layout.dp, stride) for n in (reduced, returned))
    tries = layout.sharding == "full" or framework.overlaps_gradients
    hidden = tries * job.cluster.network.overlap * min(traffic, micro_batch_seconds)
    return repeats * (traffic - hidden), repeats * hidden

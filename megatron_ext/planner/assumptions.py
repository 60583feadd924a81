"""State what a plan rests on, and what its user should know before submitting it."""

from __future__ import annotations

from collections.abc import Iterator

from megatron_ext.config.gradients import FP32_SUMS_FROM
from megatron_ext.config.presets import PRESETS
from megatron_ext.planner import hardware
from megatron_ext.planner.hardware import ERROR_RANGE, GIB, MEAN_ERROR, Cluster
from megatron_ext.planner.memory import CONTEXT_BYTES, TIGHT, WORST_MARGIN
from megatron_ext.planner.plan import Plan
from megatron_ext.planner.saving import COPY_BYTES_PER_SECOND, host_shortage
from megatron_ext.planner.shape_flags import flagless_fields

TIGHT_ADVICE = (
    "A tight layout may run out of memory, even after many steps. Add nodes, or try it for a "
    "hundred steps first."
)


def describe_cluster(cluster: Cluster) -> str:
    """Describe a cluster's constants in one sentence."""
    network, most = cluster.network, hardware.MOST_FITTED_NODES
    rate = f"{network.gbit:.4g} Gbit/s to each node"
    if network.congestion:
        rate += f" of 2, falling to {network.gbit_at(most):.3g} from {most} nodes on"
    nodes = f"{cluster.gpus_per_node} x {cluster.gpu.name} of {cluster.gpu_memory_gib:g} GiB a node"
    overlap = f"{network.overlap:.0%} of the traffic that could hide behind compute does"
    host = f"the host takes {1000 * cluster.host_seconds:.2g} ms a layer and micro-batch"
    storage = f"storage takes {cluster.storage_gbit / 8:.3g} GB/s"
    memory = "a node's host memory is taken to suffice"
    if cluster.host_memory_gib:
        memory = f"a node has {cluster.host_memory_gib:g} GiB of host memory"
    parts = [f"{cluster.name}: {nodes}", rate, overlap, host, storage, memory, *cluster.notes]
    return "; ".join(parts) + "."


def assumptions(plan: Plan) -> list[str]:
    """List what every figure of a plan takes for granted."""
    job = plan.job
    dropout = "dropout" if job.has_dropout else "no dropout"
    return [
        f"These are predictions. On published V100 and A100 runs of other frameworks, step time "
        f"was off by {MEAN_ERROR:.0%} on average, and nine times in ten by at most "
        f"{ERROR_RANGE:.0%}. This trainer has been measured on single H100s and H200s, without "
        "CUDA graphs.",
        f"{job.dtype}, {job.optimizer.title()}, {dropout}, and a corpus whose vocabulary is at "
        f"most {job.shape.vocab_size:,}.",
        f"Days count scored tokens. The last {1 - job.prefix_from:.0%} of the run has a uniform "
        f"prefix, so {job.scored_share:.0%} of the tokens that it reads are scored.",
        f"A GPU likely needs {job.framework.fragmentation:.0%} more than it allocates, and "
        f"{CONTEXT_BYTES / GIB:g} GiB for CUDA and NCCL. A layout is tight unless it has room for "
        f"{WORST_MARGIN:.0%} more.",
        "Days count no queueing, checkpoints, validation or failures.",
        f"With --async-save, each GPU copies its shards to the host at "
        f"{COPY_BYTES_PER_SECOND / 1e9:g} GB/s, and the write does not slow the steps.",
    ]


def warnings(plan: Plan) -> Iterator[str]:
    """Yield what a user should know before submitting a plan."""
    job, usual = plan.job, PRESETS[plan.preset].step_tokens
    if plan.verdict == TIGHT:
        yield TIGHT_ADVICE
    if shortage := host_shortage(job):
        yield (
            f"{shortage}. The plan has blocking saves, which may hold as much while they write, "
            "so add nodes if you can."
        )
    if job.step_tokens != usual:
        yield (
            f"A step has {job.step_tokens:,} tokens, not the {usual:,} of {plan.preset}, whose "
            "learning rate it keeps."
        )
    if job.state.gradient == 2 and job.layout.micro_batches >= FP32_SUMS_FROM:
        yield (
            f"{job.layout.micro_batches} micro-batches are summed in {job.dtype}, which more than "
            "doubles the gradient's error."
        )
    if fields := flagless_fields(job.shape, plan.preset, job.seq_length):
        yield (
            f"No flag sets {', '.join(fields)} on top of {plan.preset}: start the job with "
            "--pretrained-checkpoint, or it trains another model."
        )

"""A layout with its predicted memory and speed, and the assumptions behind them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from megatron_ext.config.presets import PRESETS
from megatron_ext.planner import hardware
from megatron_ext.planner.frameworks import OURS_UNDER_ZERO
from megatron_ext.planner.hardware import ERROR_RANGE, GIB, MEAN_ERROR, Cluster
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import CONTEXT_BYTES, Memory
from megatron_ext.planner.timing import StepTime

SIZES = ("num_layers", "hidden_size", "num_attention_heads", "vocab_size")
DAY = 86400


@dataclass(frozen=True)
class Plan:
    preset: str
    job: Job
    memory: Memory
    time: StepTime

    @property
    def missing_gib(self) -> float:
        """The memory that the fullest GPU lacks, headroom included; 0 if the layout fits."""
        return max(0.0, self.memory.needed - self.job.cluster.capacity) / GIB

    @property
    def fits(self) -> bool:
        return not self.missing_gib

    @property
    def tokens_per_second(self) -> float:
        return self.job.layout.global_batch_size * self.job.seq_length / self.time.seconds

    def days(self, tokens: float) -> float:
        return tokens / self.tokens_per_second / DAY

    @property
    def flags(self) -> list[str]:
        """The training flags, for `sagpt launch` or examples/pretrain_sagpt.py."""
        job, preset = self.job, PRESETS[self.preset]
        flags = ["--preset", self.preset]
        for name in SIZES:
            if (size := getattr(job.shape, name)) != getattr(preset, name):
                flags += [f"--{name.replace('_', '-')}", str(size)]
        return [*flags, "--seq-length", str(job.seq_length), *layout_flags(job)]

    def figures(self, tokens: float | None = None) -> dict[str, Any]:
        """Return what `--json` prints. `tokens` defaults to the preset's budget."""
        job, layout = self.job, self.job.layout
        tokens = tokens or PRESETS[self.preset].train_tokens
        days = self.days(tokens)
        return {
            "cluster": job.cluster.name,
            "preset": self.preset,
            "parameters": job.shape.parameter_count(),
            "shape": {name: getattr(job.shape, name) for name in SIZES},
            "seq_length": job.seq_length,
            "nodes": job.nodes,
            "gpus": layout.world_size,
            "network_gbit": job.cluster.network.gbit_at(job.nodes),
            "tp": layout.tp,
            "pp": layout.pp,
            "chunks": layout.chunks,
            "dp": layout.dp,
            "sharding": layout.sharding,
            "recompute": job.recompute,
            "dtype": job.dtype,
            "micro_batch_size": layout.micro_batch_size,
            "global_batch_size": layout.global_batch_size,
            "fits": self.fits,
            "missing_gib": self.missing_gib,
            "allocated_gib": self.memory.allocated / GIB,
            "memory_gib": {name: size / GIB for name, size in self.memory._asdict().items()},
            "step_seconds": self.time.seconds,
            "step_seconds_range": _range(self.time.seconds),
            "seconds": self.time._asdict(),
            "tokens_per_second": self.tokens_per_second,
            "tokens": tokens,
            "days": days,
            "days_range": _range(days),
            "gpu_hours": 24 * days * layout.world_size,
            "flags": self.flags,
        }


def _range(predicted: float) -> list[float]:
    """Return the lowest and highest true value, if the prediction has the usual error."""
    return [predicted / (1 + ERROR_RANGE), predicted / (1 - ERROR_RANGE)]


def layout_flags(job: Job) -> list[str]:
    layout = job.layout
    flags = [f"--{job.dtype}"] * (job.dtype != "fp32")
    flags += ["--engine", "deepspeed"] * (job.framework is OURS_UNDER_ZERO)
    for flag, size in {
        "--tensor-model-parallel-size": layout.tp,
        "--pipeline-model-parallel-size": layout.pp,
        "--num-virtual-stages-per-pipeline-rank": layout.chunks,
    }.items():
        flags += [flag, str(size)] * (size > 1)
    flags += ["--sequence-parallel"] * layout.sequence_parallel + ["--sharding", layout.sharding]
    flags += ["--recompute-granularity", job.recompute] * (job.recompute != "none")
    flags += ["--micro-batch-size", str(layout.micro_batch_size)]
    return [*flags, "--global-batch-size", str(layout.global_batch_size)]


def describe_cluster(cluster: Cluster) -> str:
    network, most = cluster.network, hardware.MOST_FITTED_NODES
    rate = f"{network.gbit:.4g} Gbit/s to each node"
    if network.congestion:
        rate += f" of 2, falling to {network.gbit_at(most):.3g} from {most} nodes on"
    nodes = f"{cluster.gpus_per_node} x {cluster.gpu.name} of {cluster.gpu_memory_gib:g} GiB a node"
    overlap = f"{network.overlap:.0%} of the traffic that could hide behind compute does"
    return "; ".join([f"{cluster.name}: {nodes}", rate, overlap, *cluster.notes]) + "."


def assumptions(plan: Plan) -> list[str]:
    job = plan.job
    scores = "keeps no scores" if job.fused_attention else "keeps its scores"
    return [
        f"These are predictions. On published V100 and A100 runs of other frameworks, step time "
        f"was off by {MEAN_ERROR:.0%} on average, and nine times in ten by at most "
        f"{ERROR_RANGE:.0%}. No GPU run of this trainer has checked them.",
        f"{job.dtype}, Adam, no dropout, a uniform prefix, and the auto kernel, which {scores} at "
        f"length {job.seq_length}.",
        f"To fit, a GPU needs {job.framework.fragmentation:.0%} more than it allocates, and "
        f"{CONTEXT_BYTES / GIB:g} GiB for CUDA and NCCL.",
        "Days count no queueing, checkpoints, validation or failures.",
    ]

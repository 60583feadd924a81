"""A layout with its predicted memory and speed, and its training flags."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

from megatron_ext.config.gradients import needs_fp32_sums
from megatron_ext.config.presets import PRESETS
from megatron_ext.planner.hardware import ERROR_RANGE, GIB
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import Memory, verdict, worst_need
from megatron_ext.planner.saving import SavePlan, plan_saves
from megatron_ext.planner.shape_flags import shape_flags
from megatron_ext.planner.timing import StepTime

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
        """The best guess, as a yes or no. `verdict` says how sure it is."""
        return not self.missing_gib

    @property
    def verdict(self) -> str:
        """One of "fits", "tight" and "does not fit"."""
        return verdict(self.job, self.memory)

    @property
    def tokens_per_second(self) -> float:
        return self.job.step_tokens / self.time.seconds

    def days(self, tokens: float) -> float:
        return tokens / self.tokens_per_second / DAY

    @property
    def flags(self) -> list[str]:
        """The training flags, for `sagpt launch` or examples/pretrain_sagpt.py."""
        job = self.job
        shape = shape_flags(job.shape, self.preset, job.seq_length)
        return [
            "--preset",
            self.preset,
            *shape,
            "--seq-length",
            str(job.seq_length),
            *layout_flags(job),
        ]

    def steps(self, tokens: float | None = None) -> int:
        """Count the steps of a token budget, by default the preset's as the trainer rounds it."""
        usual = max(1, PRESETS[self.preset].train_tokens // self.job.step_tokens)
        return math.ceil(tokens / self.job.step_tokens) if tokens else usual

    def saves(self, tokens: float | None = None) -> SavePlan:
        return plan_saves(self.job, self.time.seconds, self.steps(tokens))

    def figures(self, tokens: float | None = None) -> dict[str, Any]:
        """Return what `--json` prints. `tokens` defaults to the preset's budget."""
        job, layout = self.job, self.job.layout
        tokens = tokens or PRESETS[self.preset].train_tokens
        days = self.days(tokens)
        return {
            "cluster": job.cluster.name,
            "preset": self.preset,
            "parameters": job.shape.parameter_count(),
            "shape": asdict(job.shape),
            "seq_length": job.seq_length,
            "nodes": job.nodes,
            "gpus": layout.world_size,
            "network_gbit": job.cluster.network.gbit_at(job.nodes),
            "tp": layout.tp,
            "cp": layout.cp,
            "pp": layout.pp,
            "chunks": layout.chunks,
            "dp": layout.dp,
            "sharding": layout.sharding,
            "recompute": job.recompute,
            "dtype": job.dtype,
            "fp32_gradients": job.state.gradient == 4,
            "optimizer": job.optimizer,
            "attention_kernel": job.chosen_kernel,
            "micro_batch_size": layout.micro_batch_size,
            "global_batch_size": layout.global_batch_size,
            "step_tokens": job.step_tokens,
            "fits": self.fits,
            "verdict": self.verdict,
            "missing_gib": self.missing_gib,
            "allocated_gib": self.memory.allocated / GIB,
            "worst_case_gib": worst_need(job, self.memory) / GIB,
            "memory_gib": {name: size / GIB for name, size in self.memory._asdict().items()},
            "step_seconds": self.time.seconds,
            "step_seconds_range": _range(self.time.seconds),
            "seconds": self.time._asdict(),
            "tokens_per_second": self.tokens_per_second,
            "tokens": tokens,
            "days": days,
            "days_range": _range(days),
            "gpu_hours": 24 * days * layout.world_size,
            "checkpoints": self.saves(tokens)._asdict(),
            "flags": self.flags,
        }


def _range(predicted: float) -> list[float]:
    """Return the lowest and highest true value, if the prediction has the usual error."""
    return [predicted / (1 + ERROR_RANGE), predicted / (1 - ERROR_RANGE)]


def layout_flags(job: Job) -> list[str]:
    layout = job.layout
    flags = [f"--{job.dtype}"] * (job.dtype != "fp32")
    flags += ["--engine", "deepspeed"] * (job.framework.engine == "deepspeed")
    if job.fp32_gradients:
        flags.append("--accumulate-allreduce-grads-in-fp32")
    elif job.fp32_gradients is False and needs_fp32_sums(job.dtype, layout):
        flags.append("--no-accumulate-allreduce-grads-in-fp32")
    flags += ["--optimizer", job.optimizer] * (job.optimizer != "adam")
    flags += [
        "--adafactor-beta1",
        str(beta1 := job.optimizer_options.get("adafactor_beta1")),
    ] * bool(beta1)
    if job.kernel != "auto" and not job.kernel_is_implied:
        flags += ["--attention-kernel", job.kernel]
    for flag, size in {
        "--tensor-model-parallel-size": layout.tp,
        "--context-parallel-size": layout.cp,
        "--pipeline-model-parallel-size": layout.pp,
        "--num-virtual-stages-per-pipeline-rank": layout.chunks,
    }.items():
        flags += [flag, str(size)] * (size > 1)
    flags += ["--sequence-parallel"] * layout.sequence_parallel + ["--sharding", layout.sharding]
    flags += ["--recompute-granularity", job.recompute] * (job.recompute != "none")
    flags += ["--micro-batch-size", str(layout.micro_batch_size)]
    return [*flags, "--global-batch-size", str(layout.global_batch_size)]

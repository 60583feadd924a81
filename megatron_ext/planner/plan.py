"""Predict one layout's memory and speed, and give its figures and its training flags."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.config.gradients import needs_fp32_sums
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.config.presets import PRESETS
from megatron_ext.config.run import Run
from megatron_ext.planner.hardware import ERROR_RANGE, GIB
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import Memory, peak_memory, verdict, worst_need
from megatron_ext.planner.saving import SavePlan, plan_saves
from megatron_ext.planner.shape_flags import shape_flags, spell_flags
from megatron_ext.planner.timing import StepTime, step_time

DAY = 86400


@dataclass(frozen=True)
class Plan:
    """A plan is a job with its predicted memory and step time."""

    preset: str
    job: Job
    memory: Memory
    time: StepTime

    @classmethod
    def of(cls, preset: str, job: Job) -> Plan:
        """Predict a job's memory and step time."""
        return cls(preset, job, peak_memory(job), step_time(job))

    @property
    def missing_gib(self) -> float:
        """Return the memory that the fullest GPU lacks, with headroom, or 0 if the layout fits."""
        return max(0.0, self.memory.needed - self.job.cluster.capacity) / GIB

    @property
    def fits(self) -> bool:
        """Tell whether the GPU holds the likely need. `verdict` says how sure it is."""
        return not self.missing_gib

    @property
    def verdict(self) -> str:
        """Return the verdict on memory, which is "fits", "tight" or "does not fit"."""
        return verdict(self.job, self.memory)

    @property
    def tokens_per_second(self) -> float:
        return self.job.step_tokens / self.time.seconds

    def days(self, tokens: float) -> float:
        """Count the days in which the run scores this many tokens."""
        return tokens / self.job.scored_share / self.tokens_per_second / DAY

    @property
    def flags(self) -> list[str]:
        """List the training flags, for `sagpt launch` or examples/pretrain_sagpt.py."""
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
        """Count the steps that score `tokens`, or else those that the preset gives the trainer."""
        usual = max(1, PRESETS[self.preset].train_tokens // self.job.step_tokens)
        return math.ceil(tokens / self.job.scored_share / self.job.step_tokens) if tokens else usual

    def saves(self, tokens: float | None = None) -> SavePlan:
        return plan_saves(self.job, self.time.seconds, self.steps(tokens))

    def figures(self, tokens: float | None = None) -> dict[str, Any]:
        """Return what `--json` prints. `tokens` are scored, by default the preset's budget."""
        job, layout = self.job, self.job.layout
        saves = self.saves(tokens)  # those of the job that `--sbatch` writes
        tokens = tokens or PRESETS[self.preset].train_tokens
        days = self.days(tokens)
        return {
            "cluster": job.cluster.name,
            "preset": self.preset,
            "parameters": job.shape.parameter_count(),
            "shape": job.shape.as_fields(),
            "seq_length": job.seq_length,
            "nodes": job.nodes,
            "gpus": layout.world_size,
            "network_gbit": job.cluster.network.gbit_at(job.nodes),
            "tp": layout.tp,
            "cp": layout.cp,
            "pp": layout.pp,
            "chunks": layout.chunks,
            "dp": layout.dp,
            "sequence_parallel": layout.sequence_parallel,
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
            "scored_share": job.scored_share,
            "days": days,
            "days_range": _range(days),
            "days_with_saves": days * (1 + saves.added_share),
            "gpu_hours": 24 * days * layout.world_size,
            "checkpoints": saves._asdict(),
            "flags": self.flags,
        }


def _range(predicted: float) -> list[float]:
    """Return the lowest and highest true value, if the prediction has the usual error."""
    return [predicted / (1 + ERROR_RANGE), predicted / (1 - ERROR_RANGE)]


def layout_flags(job: Job) -> list[str]:
    """Spell all of a job but its shape and length. What the trainer does by default is left out."""
    layout, optimizer = job.layout, find_optimizer(job.optimizer)
    own_defaults = optimizer.default_options()
    # Each flag's value and default, by the name that it is stored under.
    settings: dict[str, tuple[Any, Any]] = {
        "fp16": (job.dtype == "fp16", False),
        "bf16": (job.dtype == "bf16", False),
        "engine": (job.engine, Run.engine),
        "accumulate_allreduce_grads_in_fp32": (_fp16_sums_flag(job), None),
        "grad_reduce_in_bf16": (job.gradient_dtype == "bf16", False),
        "optimizer": (job.optimizer, Run.optimizer),
        **{name: (job.optimizer_options.get(name, x), x) for name, x in own_defaults.items()},
        "attention_kernel": (Run.kernel if job.kernel_is_implied else job.kernel, Run.kernel),
        "fast_paths": (_fast_paths_flag(job), None),
        "hidden_dropout": (job.hidden_dropout, Run.hidden_dropout),
        "attention_dropout": (job.attention_dropout, Run.attention_dropout),
        "make_vocab_size_divisible_by": (job.vocab_multiple, Run.vocab_multiple),
        "draft_anchors": (job.draft_anchors, None),
        "tensor_model_parallel_size": (layout.tp, 1),
        "context_parallel_size": (layout.cp, 1),
        "pipeline_model_parallel_size": (layout.pp, 1),
        "num_virtual_stages_per_pipeline_rank": (layout.chunks, 1),
        "sequence_parallel": (layout.sequence_parallel, False),
        "sharding": (layout.sharding, None),
        "recompute_granularity": (job.recompute, Run.recompute),
        "micro_batch_size": (layout.micro_batch_size, None),
        "global_batch_size": (layout.global_batch_size, None),
    }
    changed = {name: value for name, (value, default) in settings.items() if value != default}
    return spell_flags(changed, optimizer.add_flags)


def _fp16_sums_flag(job: Job) -> bool | None:
    """Tell whether to ask for fp32 sums or to decline them. None means that no flag is needed."""
    if job.dtype != "fp16" or not job.engine_facts.has_megatrons_buffers:
        return None
    if job.fp32_gradients or needs_fp32_sums(job.dtype, job.layout):
        return job.fp32_gradients
    return None


def _fast_paths_flag(job: Job) -> list[str] | None:
    """Return the values of `--fast-paths`, or None where `auto` gives the job's paths."""
    usual = replace(job, fast_paths=None).paths
    idle = set() if job.shape.position_embedding_type == "rope" else {"rotary"}
    if job.paths - idle == usual - idle:
        return None
    return list(job.fast_paths or ["none"])

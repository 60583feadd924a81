"""A question to the planner is a `Run` on a cluster, with blanks for the search to fill."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from megatron_ext.config.course import PREFIX_FROM
from megatron_ext.config.engines import ENGINES, EngineFacts
from megatron_ext.config.gradients import needs_fp32_sums
from megatron_ext.config.kernels import find_kernel
from megatron_ext.config.layout import SHARDINGS, Layout
from megatron_ext.config.lora import Lora
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.config.presets import find_preset
from megatron_ext.config.run import DTYPE_BYTES, RECOMPUTATIONS, Run
from megatron_ext.config.shape import Shape
from megatron_ext.planner import kernels
from megatron_ext.planner.hardware import Cluster
from megatron_ext.planner.job import Job
from megatron_ext.util.errors import UsageError

DEFAULT_PRESET = "gpt3-175b"
CHOICES = {
    "dtype": (None, *DTYPE_BYTES),
    "sharding": (None, *SHARDINGS),
    "recompute": (None, *RECOMPUTATIONS),
    "engine": tuple(ENGINES),
}
FRACTIONS = ("adafactor_beta1", "hidden_dropout", "attention_dropout")


@dataclass(frozen=True)
class Question:
    """A question gives a model to train, and its cluster.

    The fields are those of `Run` and its `Layout`. One that is None is searched, or else follows
    from the preset and the GPU.
    """

    cluster: Cluster
    preset: str = DEFAULT_PRESET
    _: KW_ONLY
    sizes: Mapping[str, Any] = field(default_factory=dict)  # fields of `Shape` that differ
    seq_length: int | None = None
    global_batch_size: int | None = None
    dtype: str | None = None
    tp: int | None = None
    cp: int | None = None
    pp: int | None = None
    chunks: int | None = None
    chunk_layers: int | None = None  # in place of `chunks`, which then follow from the stages
    sequence_parallel: bool | None = None  # under tensor parallelism; by default where possible
    micro_batch_size: int | None = None
    sharding: str | None = None
    recompute: str | None = None
    engine: str = Run.engine
    optimizer: str = Run.optimizer
    optimizer_options: Mapping[str, Any] = field(default_factory=dict)
    adafactor_beta1: float = 0.0  # a short way to give that one of `optimizer_options`
    attention_kernel: str = Run.kernel
    fp32_gradients: bool | None = None  # in fp16, by default where many micro-batches are summed
    fast_paths: tuple[str, ...] | None = None
    hidden_dropout: float = Run.hidden_dropout
    attention_dropout: float = Run.attention_dropout
    vocab_multiple: int = Run.vocab_multiple
    draft_anchors: int | None = None
    fp8: str | None = None
    lora: Lora | None = None
    prefix_from: float | None = None  # by default as in the trainer

    def __post_init__(self) -> None:
        for check in (self._value_mistakes, self._engine_mistakes, self._training_mistakes):
            for mistake in check():
                raise UsageError(mistake)

    def job(self, layout: Layout, recompute: str) -> Job:
        """Fill in the blanks, and place the run on the cluster."""
        run = Run(
            self.shape,
            self.length,
            layout,
            self.precision,
            recompute,
            self.attention_kernel,
            engine=self.engine,
            optimizer=self.optimizer,
            optimizer_options=self._options,
            fp32_gradients=self._sums_in_fp32(layout),
            fast_paths=self.fast_paths,
            hidden_dropout=self.hidden_dropout,
            attention_dropout=self.attention_dropout,
            vocab_multiple=self.vocab_multiple,
            draft_anchors=self.draft_anchors,
            fp8=self.fp8,
            lora=self.lora,
            prefix_from=self.causal_share,
        )
        return Job.on(self.cluster, run)

    @cached_property
    def length(self) -> int:
        """Return the length of a sample."""
        usual = find_preset(self.preset).seq_length
        return self.seq_length or min(usual, self.sizes.get("max_position_embeddings", usual))

    @cached_property
    def shape(self) -> Shape:
        sizes = {"max_position_embeddings": self.length, **self.sizes}
        return find_preset(self.preset).shape(**sizes)

    @cached_property
    def rows(self) -> int:
        """Count a step's rows. At any length the preset's tokens stay, like its learning rate."""
        usual = round(find_preset(self.preset).step_tokens / self.length)
        return self.global_batch_size or max(1, usual)

    @property
    def precision(self) -> str:
        """Name the dtype that was asked for, or else the best one that the device has."""
        if self.dtype:
            return self.dtype
        if not self.cluster.has_gpus:
            return "fp32"
        return "bf16" if self.cluster.gpu.has_bf16 else "fp16"

    @cached_property
    def _options(self) -> dict[str, Any]:
        options = find_optimizer(self.optimizer).default_options() | dict(self.optimizer_options)
        if self.adafactor_beta1:
            options["adafactor_beta1"] = self.adafactor_beta1
        return options

    @property
    def engine_facts(self) -> EngineFacts:
        return ENGINES[self.engine]

    @property
    def causal_share(self) -> float:
        usual = 0.0 if self.shape.facts.divides_rows else PREFIX_FROM
        return usual if self.prefix_from is None else self.prefix_from

    def _sums_in_fp32(self, layout: Layout) -> bool | None:
        is_open = self.fp32_gradients is None and self.engine_facts.has_megatrons_buffers
        if is_open and self.precision == "fp16":
            return needs_fp32_sums(self.precision, layout)
        return self.fp32_gradients

    def _value_mistakes(self) -> Iterator[str]:
        for name, value in vars(self).items():
            if name in FRACTIONS:
                if not 0 <= value < 1:
                    yield f"--{name.replace('_', '-')} must lie in [0, 1), not {value}"
            elif type(value) is int and value < 1 and name != "prefix_from":
                yield f"{name} must be at least 1, not {value}"
        if not 0 <= self.causal_share <= 1:
            yield f"--prefix-from must lie in [0, 1], not {self.prefix_from}"
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                yield f"{name} must be one of {', '.join(filter(None, choices))}"
        if self.chunks and self.chunk_layers:
            yield (
                "choose one of --num-layers-per-virtual-pipeline-stage and "
                "--num-virtual-stages-per-pipeline-rank"
            )

    def _engine_mistakes(self) -> Iterator[str]:
        optimizer = find_optimizer(self.optimizer)
        engine, splits = self.engine_facts, self.engine_facts.splits_rows_and_layers
        lacking = {
            "pipeline": max(self.pp or 1, self.chunks or 1) > 1 and not splits,
            "--context-parallel-size": (self.cp or 1) > 1 and not splits,
            "--sequence-parallel": self.sequence_parallel and not splits,
            f"--optimizer {self.optimizer}": self.engine not in optimizer.engines,
            "--accumulate-allreduce-grads-in-fp32": (
                self.fp32_gradients and not engine.has_megatrons_buffers
            ),
        }
        for name in filter(lacking.get, lacking):
            yield f"the {engine.title} engine has no {name}"
        if self.sharding and self.sharding not in optimizer.shardings:
            shardings = " or ".join(optimizer.shardings)
            yield f"--optimizer {self.optimizer} needs --sharding {shardings}"

    def _training_mistakes(self) -> Iterator[str]:
        gpu, kernel = self.cluster.gpu, self.attention_kernel
        if self.dtype == "bf16" and not gpu.has_bf16:
            yield f"the {gpu.name} has no bf16: use fp16"
        if self.fp8 and not (gpu.has_fp8 and self.precision == "bf16"):
            yield "--fp8-format needs --bf16, and an H100 or newer"
        if kernel != "auto" and not kernels.runs_on(kernel, gpu):
            yield f"--attention-kernel {kernel} needs an A100 or newer: use auto"
        if kernel != "auto" and self.attention_dropout and not find_kernel(kernel).has_dropout:
            yield f"--attention-kernel {kernel} has no --attention-dropout: use auto"
        if self.adafactor_beta1 and self.optimizer != "adafactor":
            yield "--adafactor-beta1 needs --optimizer adafactor"
        if self.fp32_gradients is False and self.precision == "fp32":
            yield "only 16-bit gradients are summed in fewer than 32 bits: add --fp16"
        if self.length > (longest := self.shape.max_position_embeddings):
            yield f"--seq-length {self.length} must not exceed --max-position-embeddings {longest}"
        yield from self.shape.facts.refusals(self.shape, self.cp or 1, kernel)

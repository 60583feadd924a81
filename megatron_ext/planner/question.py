"""What the user fixes of a model, its training and its layout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from megatron_ext.config.kernels import find_kernel
from megatron_ext.config.layout import SHARDINGS
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.config.presets import find_preset
from megatron_ext.config.run import DTYPE_BYTES, RECOMPUTATIONS
from megatron_ext.config.shape import Shape
from megatron_ext.planner import kernels
from megatron_ext.planner.frameworks import ENGINES
from megatron_ext.planner.hardware import Cluster
from megatron_ext.util.errors import UsageError

CHOICES = {
    "dtype": (None, *DTYPE_BYTES),
    "sharding": (None, *SHARDINGS),
    "recompute": (None, *RECOMPUTATIONS),
    "engine": ENGINES,
}


@dataclass(frozen=True)
class Question:
    """A model to train and its cluster. A field that is None is searched, or is the preset's."""

    cluster: Cluster
    preset: str = "gpt3-175b"
    _: KW_ONLY
    sizes: Mapping[str, Any] = field(default_factory=dict)  # fields of `Shape` that differ
    seq_length: int | None = None
    global_batch_size: int | None = None
    dtype: str | None = None
    tp: int | None = None
    cp: int | None = None
    pp: int | None = None
    chunks: int | None = None
    micro_batch_size: int | None = None
    sharding: str | None = None
    recompute: str | None = None
    engine: str = "megatron"
    optimizer: str = "adam"
    adafactor_beta1: float = 0.0
    attention_kernel: str = "auto"
    fp32_gradients: bool | None = None  # in fp16; by default where many micro-batches are summed

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is int and value < 1 and name != "adafactor_beta1":
                raise UsageError(f"{name} must be at least 1, not {value}")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise UsageError(f"{name} must be one of {', '.join(filter(None, choices))}")
        self._check_engine()
        self._check_training()
        self._check_architecture()

    def _check_architecture(self) -> None:
        shape, kernel = self.shape, self.attention_kernel
        lacking = {
            "--context-parallel-size": (self.cp or 1) > 1,
            "--attention-kernel flex": kernel == "flex",
        }
        for name, is_asked in lacking.items():
            if is_asked and shape.encoder_num_layers:
                raise UsageError(f"an encoder-decoder has no {name}: drop one of them")
        if shape.has_relative_bias and kernel != "auto" and not find_kernel(kernel).keeps_scores:
            raise UsageError(f"--attention-kernel {kernel} adds no relative bias: use auto")

    def _check_engine(self) -> None:
        lacking = {
            "pipeline": max(self.pp or 1, self.chunks or 1) > 1,
            "--context-parallel-size": (self.cp or 1) > 1,
            f"--optimizer {self.optimizer}": self.engine
            not in find_optimizer(self.optimizer).engines,
            "--accumulate-allreduce-grads-in-fp32": self.fp32_gradients,
        }
        for name, is_asked in lacking.items():
            if is_asked and self.engine == "deepspeed":
                raise UsageError(f"the DeepSpeed engine has no {name}")

    def _check_training(self) -> None:
        gpu, kernel, beta1 = self.cluster.gpu, self.attention_kernel, self.adafactor_beta1
        if self.dtype == "bf16" and not gpu.has_bf16:
            raise UsageError(f"the {gpu.name} has no bf16: use fp16")
        if kernel != "auto" and not kernels.runs_on(kernel, gpu):
            raise UsageError(f"--attention-kernel {kernel} needs an A100 or newer: use auto")
        if not 0 <= beta1 < 1:
            raise UsageError(f"--adafactor-beta1 must lie in [0, 1), not {beta1}")
        if beta1 and self.optimizer != "adafactor":
            raise UsageError("--adafactor-beta1 needs --optimizer adafactor")
        if self.fp32_gradients is False and self.precision != "fp16":
            raise UsageError("only fp16 gradients are summed in fewer than 32 bits: add --fp16")
        if self.length > (longest := self.shape.max_position_embeddings):
            raise UsageError(
                f"--seq-length {self.length} must not exceed --max-position-embeddings {longest}"
            )

    @cached_property
    def length(self) -> int:
        usual = find_preset(self.preset).seq_length
        return self.seq_length or min(usual, self.sizes.get("max_position_embeddings", usual))

    @cached_property
    def shape(self) -> Shape:
        sizes = {"max_position_embeddings": self.length, **self.sizes}
        return find_preset(self.preset).shape(**sizes)

    @cached_property
    def rows(self) -> int:
        """The rows of a step. At any length the preset's tokens stay, as its learning rate does."""
        usual = round(find_preset(self.preset).step_tokens / self.length)
        return self.global_batch_size or max(1, usual)

    @property
    def precision(self) -> str:
        gpu = self.cluster.gpu
        return self.dtype or ("fp32" if gpu.name == "CPU" else "bf16" if gpu.has_bf16 else "fp16")

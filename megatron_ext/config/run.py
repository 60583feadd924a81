"""The one description of a run, which the trainer and the planner both read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from megatron_ext.config.engines import DEFAULT_ENGINE, ENGINES, EngineFacts
from megatron_ext.config.layout import Layout
from megatron_ext.config.lora import Lora
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.config.shape import Shape, anchor_count

DTYPE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
RECOMPUTATIONS = ("none", "selective", "full")


@dataclass(frozen=True)
class Run:
    """The settings that decide the memory and the speed of a training step.

    `describe.py` makes one from flags. The schedule, the data, the folders and the objective's
    options are no part of it.
    """

    shape: Shape
    seq_length: int
    layout: Layout
    dtype: str = "fp32"
    recompute: str = "none"
    kernel: str = "auto"
    _: KW_ONLY
    engine: str = DEFAULT_ENGINE
    objective: str = "prefix"
    optimizer: str = "adam"
    # The values of the optimizer's own flags, such as `adafactor_beta1`.
    optimizer_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    fp32_gradients: bool | None = None  # by default in every dtype but fp16
    fast_paths: tuple[str, ...] | None = None  # by default all that the device can run
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    vocab_multiple: int = 128  # to which each tensor-parallel rank's vocabulary is padded
    draft_anchors: int | None = None  # of a row, if the shape has drafts; None takes the default
    fp8: str | None = None  # the format of the layers' matmuls
    prefix_from: float = 0.0  # the share of the run that has no prefixes
    lora: Lora | None = None

    @property
    def engine_facts(self) -> EngineFacts:
        return ENGINES[self.engine]

    @property
    def adapter_rank(self) -> int:
        """The rank of its adapters, which is above 0 where the model is frozen."""
        return self.lora.rank if self.lora else self.shape.draft_adapter_rank

    @property
    def learned_parameters(self) -> int:
        shape = self.shape
        if not self.lora:
            return shape.drafter_parameters if self.adapter_rank else shape.parameter_count()
        embeddings = shape.embedding_parameters() if self.lora.trains_embeddings else 0
        return shape.adapter_parameters(self.lora.rank) + shape.drafter_parameters + embeddings

    @property
    def draft_positions(self) -> int:
        return self.shape.draft_tokens * anchor_count(self.draft_anchors, self.seq_length)

    @property
    def positions(self) -> int:
        """The positions of a row that the layers see: its own, and then its drafts."""
        return self.seq_length + self.draft_positions

    @property
    def gradient_dtype(self) -> str:
        """The dtype in which the gradients of a step's micro-batches are summed."""
        in_fp32 = self.dtype != "fp16" if self.fp32_gradients is None else self.fp32_gradients
        return "fp32" if in_fp32 else self.dtype

    @property
    def has_dropout(self) -> bool:
        return bool(self.hidden_dropout or self.attention_dropout)

    @property
    def padded_vocab_size(self) -> int:
        return self.shape.padded_vocab_size(self.layout.tp, self.vocab_multiple)

    @property
    def checkpoint_bytes(self) -> int:
        """The size of a checkpoint: fp32 weights, and the optimizer's state of those that learn."""
        shape, optimizer = self.shape, find_optimizer(self.optimizer)
        learned = self.learned_parameters
        count = learned if self.lora else shape.parameter_count()
        embeddings = max(0, count - shape.num_layers * shape.layer_parameters)
        state = learned * (optimizer.state_bytes(self.optimizer_options) or 0)
        return 4 * count + state + embeddings * optimizer.embedding_bytes

    @property
    def step_tokens(self) -> int:
        return self.layout.global_batch_size * self.seq_length

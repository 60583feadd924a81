"""One model in one layout on one cluster: what both the memory and the time are computed from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megatron_ext.config.layout import Layout
from megatron_ext.config.shape import Shape
from megatron_ext.planner.frameworks import OURS, Framework, StateBytes
from megatron_ext.planner.hardware import Cluster

DTYPE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
RECOMPUTATIONS = ("none", "selective", "full")
SHORTEST_TILED = 512  # below this length the `auto` kernel keeps its scores


class PipelineStage(NamedTuple):
    position: int
    layers: int
    embeddings: int  # parameters of embeddings and the output layer on one of its ranks
    has_head: bool


@dataclass(frozen=True)
class Job:
    cluster: Cluster
    shape: Shape
    seq_length: int
    layout: Layout
    dtype: str
    recompute: str = "none"
    fused_attention: bool = True
    framework: Framework = OURS

    @cached_property
    def nodes(self) -> int:
        return -(-self.layout.world_size // self.cluster.gpus_per_node)

    @cached_property
    def element(self) -> int:
        """The bytes of one weight or activation."""
        return DTYPE_BYTES[self.dtype]

    @cached_property
    def state(self) -> StateBytes:
        is_full = self.layout.sharding == "full"
        return (self.framework.fully_sharded_state if is_full else self.framework.state)[self.dtype]

    @cached_property
    def tokens(self) -> int:
        """The tokens in a micro-batch."""
        return self.layout.micro_batch_size * self.seq_length

    @cached_property
    def hidden_bytes(self) -> int:
        """The bytes of a micro-batch's hidden states, before sequence parallelism shards them."""
        return self.tokens * self.shape.hidden_size * self.element

    @cached_property
    def sequence_shards(self) -> int:
        return self.layout.tp if self.layout.sequence_parallel else 1

    @cached_property
    def scores(self) -> float:
        """Attention scores that one layer writes to memory on one rank, for a micro-batch."""
        heads = self.shape.num_attention_heads / self.layout.tp
        return 0 if self.fused_attention else self.tokens * self.seq_length * heads

    @cached_property
    def vocab_rows(self) -> int:
        """The embedding rows on one tensor-parallel rank."""
        return self.shape.padded_vocab_size(self.layout.tp) // self.layout.tp

    @cached_property
    def layer_parameters(self) -> float:
        """A layer's parameters on one rank. Unsharded norms and biases would add under 0.1%."""
        return self.shape.layer_parameters / self.layout.tp

    @cached_property
    def widths(self) -> tuple[float, float, float, float]:
        """One rank's widths: Q, K and V together, attention's output, and the MLP's matmuls."""
        shape, tp = self.shape, self.layout.tp
        attended = shape.num_attention_heads * shape.kv_channels / tp
        qkv = attended + 2 * shape.num_query_groups * shape.kv_channels / tp
        ffn = shape.ffn_hidden_size / tp
        return qkv, attended, ffn * (1 + shape.swiglu), ffn

    @cached_property
    def stages(self) -> list[PipelineStage]:
        """The first, second and last pipeline stages. No other is fuller or slower."""
        shape, pp = self.shape, self.layout.pp
        vocab = self.vocab_rows * shape.hidden_size
        is_learned = shape.position_embedding_type == "learned_absolute"
        first = vocab + is_learned * shape.max_position_embeddings * shape.hidden_size
        if pp == 1:
            embeddings = first + shape.untie_embeddings_and_output_weights * vocab
            return [PipelineStage(0, shape.num_layers, embeddings, True)]
        layers = at_ends = -(-shape.num_layers // pp)
        if self.framework.embeddings_take_layer_slots and layers * pp == shape.num_layers + 2:
            at_ends -= 1
        middle = [PipelineStage(1, layers, 0, False)] if pp > 2 else []
        return [
            PipelineStage(0, at_ends, first, False),
            *middle,
            PipelineStage(pp - 1, at_ends, vocab, True),
        ]

    def parameters(self, stage: PipelineStage) -> float:
        """Count a stage's parameters on one rank, before data-parallel sharding."""
        return stage.layers * self.layer_parameters + stage.embeddings

"""One model in one layout on one cluster: what both the memory and the time are computed from."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from megatron_ext.config import engines
from megatron_ext.config.fast_paths import FAST_PATHS, WITHOUT_COMPILER, graph_obstacle
from megatron_ext.config.kernels import KernelFacts, find_kernel
from megatron_ext.config.layout import BAND
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.config.run import DTYPE_BYTES, Run
from megatron_ext.planner import kernels
from megatron_ext.planner.frameworks import (
    ADAM_MOMENTS,
    ADAM_SCRATCH,
    ENGINES,
    OURS,
    Framework,
    StateBytes,
)
from megatron_ext.planner.hardware import GIB, Cluster
from megatron_ext.util.errors import UsageError

# The loss keeps its logits up to this share of a GPU's memory, or this many bytes on a CPU.
KEPT_LOGITS_SHARE, KEPT_LOGITS_ON_A_CPU = 1 / 8, 2**32


class PipelineStage(NamedTuple):
    position: int
    layers: int
    embeddings: int  # parameters outside the layers, on one of its ranks
    has_head: bool
    by_stack: tuple[int, ...]  # how many of its `layers` belong to each stack


@dataclass(frozen=True, kw_only=True)
class Job(Run):
    """A run on a cluster. In another framework, the kernel `triton` means its flash attention."""

    cluster: Cluster
    framework: Framework = OURS
    kernel_is_implied: bool = False  # `auto` leaves out the kernels that would take more memory

    @classmethod
    def on(cls, cluster: Cluster, run: Run) -> Job:
        """Place one of this package's runs on a cluster."""
        described = {each.name: getattr(run, each.name) for each in fields(Run)}
        return cls(**described, cluster=cluster, framework=ENGINES[run.engine])

    @cached_property
    def is_ours(self) -> bool:
        return self.framework.engine is not None

    @cached_property
    def has_megatrons_buffers(self) -> bool:
        """Tell whether it is one of our runs, under an engine that has them."""
        name = self.framework.engine
        return name is not None and engines.ENGINES[name].has_megatrons_buffers

    @cached_property
    def chosen_kernel(self) -> str:
        if self.kernel == "auto" and self.shape.has_relative_bias:
            return "softmax"  # no fused kernel adds a bias
        work = (self.dtype, self.positions, self.attention_dropout > 0)
        name = kernels.choose_kernel(self.kernel, self.cluster.gpu, *work)
        is_split = self.layout.cp > 1 and self.positions > BAND and not self.attention_dropout
        return "tiled" if self.kernel == "auto" and name == "softmax" and is_split else name

    @cached_property
    def is_banded(self) -> bool:
        """Tell whether scores exist for a band of queries at a time, and are computed twice."""
        return self.keeps_scores and self.layout.cp > 1 and self.positions > BAND

    @cached_property
    def kernel_facts(self) -> KernelFacts:
        return find_kernel(self.chosen_kernel)

    @cached_property
    def keeps_scores(self) -> bool:
        return self.kernel_facts.keeps_scores

    @cached_property
    def keeps_dropout_masks(self) -> bool:
        return self.framework.dropout or self.has_dropout

    @cached_property
    def paths(self) -> frozenset[str]:
        """Name the fast paths in use. DeepSpeed has its own optimizer step and gradient buffers."""
        if not self.is_ours:
            return frozenset()
        usual = FAST_PATHS if self.cluster.has_gpus else ()
        paths = frozenset(usual if self.fast_paths is None else self.fast_paths)
        return paths if self.has_megatrons_buffers else paths.difference(WITHOUT_COMPILER)

    @cached_property
    def can_have_graphs(self) -> bool:
        """Tell whether the layers run as CUDA graphs, provided that the memory has room."""
        is_wanted = "graphs" in self.paths and self.cluster.has_gpus
        return is_wanted and not graph_obstacle(self, self.chosen_kernel, self.paths)

    @cached_property
    def scored_share(self) -> float:
        """Return the share of all the run's positions that are scored."""
        return self.prefix_from + (1 - self.prefix_from) * self.framework.scored_share

    @cached_property
    def visible_share(self) -> float:
        """Return the share of query-key pairs that attend, over the whole run."""
        return self.prefix_from / 2 + (1 - self.prefix_from) * self.framework.visible_share

    @cached_property
    def nodes(self) -> int:
        return -(-self.layout.world_size // self.cluster.gpus_per_node)

    @cached_property
    def element(self) -> int:
        """Count the bytes of one weight or activation."""
        return DTYPE_BYTES[self.dtype]

    @cached_property
    def moment_bytes(self) -> int:
        """Count the bytes of the optimizer's own state for each parameter."""
        size = find_optimizer(self.optimizer).state_bytes(self.optimizer_options)
        if size is None:
            raise UsageError(f"--optimizer {self.optimizer} does not declare its `state_bytes`")
        return size

    @cached_property
    def state(self) -> StateBytes:
        framework, dtype = self.framework, self.dtype
        if self.fp32_gradients is not None and dtype != "fp32" and self.has_megatrons_buffers:
            dtype = "bf16" if self.fp32_gradients else "fp16"  # their bytes differ in nothing else
        is_full = self.layout.sharding == "full"
        state = (framework.fully_sharded_state if is_full else framework.state)[dtype]
        state = state._replace(optimizer=state.optimizer - ADAM_MOMENTS + self.moment_bytes)
        needs_scratch = find_optimizer(self.optimizer).needs_scratch and self.cluster.has_gpus
        if not needs_scratch or "optimizer" in self.paths:
            state = state._replace(update=max(0, state.update - ADAM_SCRATCH))
        return state

    @cached_property
    def tokens(self) -> int:
        """Count one context-parallel rank's positions in a micro-batch, with any drafts."""
        return self.layout.micro_batch_size * self.positions // self.layout.cp

    @cached_property
    def hidden_bytes(self) -> int:
        """Count a micro-batch's bytes of hidden states, before sequence parallelism shards them."""
        return self.tokens * self.shape.hidden_size * self.element

    @cached_property
    def sequence_shards(self) -> int:
        return self.layout.tp if self.layout.sequence_parallel else 1

    @cached_property
    def scores(self) -> float:
        """Count a micro-batch's attention scores that one layer holds at a time on one rank."""
        heads = self.shape.num_attention_heads / self.layout.tp
        queries = BAND if self.is_banded else self.positions
        return self.tokens * queries * heads if self.keeps_scores else 0.0

    @cached_property
    def band_scores(self) -> float:
        """Count the scores that `tiled` holds at a time, where it takes bands of queries."""
        is_plain = not (self.draft_positions or self.shape.facts.divides_rows)
        has_fused_calls = self.cluster.has_gpus and self.element == 2 and is_plain
        if self.chosen_kernel != "tiled" or has_fused_calls:
            return 0.0
        heads = self.shape.num_attention_heads / self.layout.tp
        return self.tokens * min(BAND, self.positions) * heads

    @cached_property
    def vocab_rows(self) -> int:
        """Count the embedding rows on one tensor-parallel rank."""
        return self.padded_vocab_size // self.layout.tp

    @cached_property
    def kept_logit_bytes(self) -> float:
        """Return the most bytes of logits that our loss keeps. It computes the rest again."""
        if not self.cluster.has_gpus:
            return KEPT_LOGITS_ON_A_CPU
        return KEPT_LOGITS_SHARE * self.cluster.gpu_memory_gib * GIB

    @cached_property
    def layer_parameters(self) -> float:
        """Count a layer's parameters on one rank. Unsharded norms and biases add under 0.1%."""
        return self.shape.layer_parameters / self.layout.tp

    @cached_property
    def added_parameters(self) -> list[float]:
        """Count what a layer of each stack has beyond those."""
        return [self.shape.added_parameters(stack) / self.layout.tp for stack in self.shape.stacks]

    @cached_property
    def widths(self) -> tuple[float, float, float, float]:
        """Return one rank's widths of Q, K and V together, attention's output, fc1 and fc2."""
        shape, tp = self.shape, self.layout.tp
        attended = shape.num_attention_heads * shape.kv_channels / tp
        qkv = attended + 2 * shape.num_query_groups * shape.kv_channels / tp
        ffn = shape.ffn_hidden_size / tp
        return qkv, attended, 2 * ffn if shape.is_gated else ffn, ffn

    @cached_property
    def stages(self) -> list[PipelineStage]:
        """List the pipeline's ends, and the first other stage of each kind. None is fuller."""
        shape, pp = self.shape, self.layout.pp
        vocab = self.vocab_rows * shape.hidden_size
        first, extra = vocab, shape.facts.extra_parameters(shape)
        if shape.position_embedding_type == "learned_absolute":
            first += shape.max_position_embeddings * shape.hidden_size
        if pp == 1:
            head = vocab if shape.untie_embeddings_and_output_weights else 0
            return [self._stage(0, shape.num_layers, first + head + extra)]
        layers = at_ends = -(-shape.num_layers // pp)
        if self.framework.embeddings_take_layer_slots and layers * pp == shape.num_layers + 2:
            at_ends -= 1
        positions = range(1, pp - 1 if len(shape.stacks) > 1 else min(2, pp - 1))
        middle = (self._stage(position, layers, 0) for position in reversed(positions))
        kinds = {stage.by_stack: stage for stage in middle}.values()
        return [self._stage(0, at_ends, first), *kinds, self._stage(pp - 1, at_ends, vocab + extra)]

    def _stage(self, position: int, layers: int, embeddings: int) -> PipelineStage:
        """Divide a stage's layers among the stacks. Chunks go to the stages in turn."""
        stacks, pp, chunks = self.shape.stacks, self.layout.pp, self.layout.chunks
        size, boundary, counts = self.shape.num_layers // (pp * chunks), 0, [layers]
        for stack in stacks[:-1]:
            boundary += stack.layers
            ends = (size * (chunk * pp + position + 1) for chunk in range(chunks))
            later = sum(min(size, max(0, end - boundary)) for end in ends)
            counts[-1:] = counts[-1] - later, later
        return PipelineStage(position, layers, embeddings, position == pp - 1, tuple(counts))

    def parameters(self, stage: PipelineStage) -> float:
        """Count a stage's parameters on one rank, before data-parallel sharding."""
        added = math.sumprod(stage.by_stack, self.added_parameters)
        own = stage.layers * self.layer_parameters + added + stage.embeddings
        return own + self._adapter_parameters(stage)

    def learned_share(self, stage: PipelineStage) -> float:
        """Return the share of those that have gradients and optimizer state."""
        embeddings = stage.embeddings if self.lora and self.lora.trains_embeddings else 0
        learned = self._adapter_parameters(stage) + embeddings
        return learned / self.parameters(stage) if self.adapter_rank else 1

    def _adapter_parameters(self, stage: PipelineStage) -> float:
        """Count them on one rank, which has its shard of one matrix and all of the other."""
        sides = sum(self.widths) + 4 * self.shape.hidden_size
        return stage.layers * self.adapter_rank * sides

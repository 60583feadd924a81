"""Choosing the micro-batch on a GPU: the largest that the planner's memory model lets fit."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import torch

from megatron_ext.config.layout import Layout
from megatron_ext.config.shape import Shape
from megatron_ext.ops.cross_entropy import CHUNK
from megatron_ext.planner.frameworks import ENGINES
from megatron_ext.planner.hardware import profile
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import peak_memory
from megatron_ext.training.ranks import Ranks

USABLE_SHARE = 0.95  # of the free memory, beside the planner's own allowance for the allocator
MICRO_BATCHES_A_STAGE = 4  # which keeps a pipeline's bubble under a fifth of the step
MOST_TOKENS = 2**17  # in a micro-batch: the host is long since idle, and indices stay in 32 bits


def free_memory(ranks: Ranks, device: torch.device) -> float:
    """The fewest bytes that any rank has to itself. Collective."""
    card = str(torch.cuda.get_device_properties(device).uuid)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    found = ranks.gather((card, torch.cuda.mem_get_info(device)[0] + cached))
    sharers = Counter(card for card, _ in found)
    return min(free / sharers[card] for card, free in found)


@dataclass(frozen=True)
class MemoryBudget:
    """What decides a run's memory beside its layout, and how much it may take."""

    free_bytes: float
    shape: Shape
    seq_length: int
    precision: str
    engine: str
    recompute: str
    dropout: bool
    fp32_gradients: bool
    compiled: bool  # then a layer keeps its activation, and the loss makes no fp32 copies

    def fits(self, layout: Layout, keeps_scores: bool) -> bool:
        framework = replace(
            ENGINES[self.engine], dropout=self.dropout, keeps_mlp_activation=self.compiled
        )
        # Of a cluster, memory depends only on its having GPUs.
        where = (profile("a100-80gb-x8"), self.shape, self.seq_length, layout, self.precision)
        job = Job(*where, self.recompute, not keeps_scores, framework)
        memory = peak_memory(job)
        loss = job.tokens * min(CHUNK["cuda"], job.vocab_rows) * (4 if self.compiled else 12)
        widened = memory.gradients * (self.fp32_gradients and job.state.gradient == 2)
        return memory.needed + loss + widened <= USABLE_SHARE * self.free_bytes

    def largest_micro_batch(self, layout: Layout, keeps_scores: bool, eval_rows: int) -> int:
        """It divides the step, and the `eval_rows` of a validation step if those are given."""
        stages = layout.pp if layout.pp == 1 else layout.pp * MICRO_BATCHES_A_STAGE
        for size in range(min(MOST_TOKENS // self.seq_length, layout.global_batch_size), 1, -1):
            larger = replace(layout, micro_batch_size=size)
            is_even = not any(
                n % larger.batch_multiple for n in (larger.global_batch_size, eval_rows)
            )
            is_full = larger.micro_batches >= max(layout.pp, stages // layout.chunks)
            if is_even and is_full and self.fits(larger, keeps_scores):
                return size
        return 1

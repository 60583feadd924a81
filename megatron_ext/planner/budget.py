"""Fit a run into one GPU's memory. This is all that the trainer asks of the planner."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from megatron_ext.config.gradients import needs_fp32_sums
from megatron_ext.config.layout import Layout
from megatron_ext.config.run import Run
from megatron_ext.planner.hardware import GIB, profile
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import BUDGET_SHARE, peak_memory

MICRO_BATCHES_A_STAGE = 4  # which keeps a pipeline's bubble under a fifth of the step
MOST_TOKENS = 2**17  # on a rank at a time: the host is long since idle, and indices fit 32 bits


@dataclass(frozen=True)
class MemoryBudget:
    """A budget is the memory that one rank may take."""

    free_bytes: float
    total_bytes: float = 0  # of the GPU, which decides how many logits the loss keeps
    summed_rows: int = 0  # of the largest step, if its micro-batches decide on fp32 sums

    def with_micro_batch(self, run: Run, size: int) -> Run:
        """Return the run at this micro-batch size, with fp32 sums if that size calls for them."""
        layout = replace(run.layout, micro_batch_size=size)
        is_long = needs_fp32_sums(run.dtype, replace(layout, global_batch_size=self.summed_rows))
        return replace(run, layout=layout, fp32_gradients=is_long or run.fp32_gradients)

    def fits(self, run: Run, keeps_scores: bool, with_graphs: bool = False) -> bool:
        """Tell whether the memory model leaves room, for a kernel that keeps its scores or not.

        Its allowance for CUDA and NCCL is taken from memory that was free with CUDA's context and
        the world's communicator in place, so all of it is left for the other communicators.
        """
        kernels = ["softmax"] if keeps_scores else ["triton", "flex"]  # they copy different inputs
        return all(self._fits(run, kernel, with_graphs) for kernel in kernels)

    def fits_graphs(self, run: Run, kernel: str) -> bool:
        return self._fits(run, kernel, with_graphs=True)

    def _fits(self, run: Run, kernel: str, with_graphs: bool) -> bool:
        # Of a cluster, memory depends only on its having GPUs, and on their size.
        gib = max(self.free_bytes, self.total_bytes) / GIB
        cluster = replace(profile("a100-80gb-x8"), gpu_memory_gib=gib)
        job = Job.on(cluster, replace(run, kernel=kernel))
        needed = peak_memory(job, graphs=with_graphs and job.can_have_graphs).needed
        return needed <= BUDGET_SHARE * self.free_bytes

    def with_affordable_sums(self, run: Run, keeps_scores: bool) -> MemoryBudget:
        """Give up the rule of fp32 sums if they alone keep the run from fitting as it is."""
        by_rule = self.with_micro_batch(run, run.layout.micro_batch_size)
        is_too_large = not self.fits(by_rule, keeps_scores) and self.fits(run, keeps_scores)
        return replace(self, summed_rows=0) if is_too_large else self

    def largest_micro_batch(self, run: Run, keeps_scores: bool, eval_rows: int = 0) -> int:
        """Return the largest size that fits, keeps a pipeline full and divides `eval_rows`."""
        layout = run.layout
        fewest = layout.pp * MICRO_BATCHES_A_STAGE // layout.chunks if layout.pp > 1 else 1

        def suits(larger: Layout) -> bool:
            tried = self.with_micro_batch(run, larger.micro_batch_size)
            return larger.micro_batches >= fewest and self.fits(tried, keeps_scores, True)

        return largest_divisor(layout, MOST_TOKENS * layout.cp // run.positions, eval_rows, suits)


def largest_divisor(
    layout: Layout, most: int, eval_rows: int, suits: Callable[[Layout], bool] = bool
) -> int:
    """Return the largest micro-batch that divides both batches, and gives each stage one."""
    for size in range(min(most, layout.global_batch_size), 1, -1):
        larger = replace(layout, micro_batch_size=size)
        is_even = math.gcd(larger.global_batch_size, eval_rows) % larger.batch_multiple == 0
        if is_even and larger.micro_batches >= larger.pp and suits(larger):
            return size
    return 1

"""Fitting a run to its device: the micro-batch, and the candidates that start-up will try."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_ext.checkpoint.manifest import TrainingRecord
from megatron_ext.config.gradients import needs_fp32_sums
from megatron_ext.config.layout import Layout
from megatron_ext.config.presets import PRESETS
from megatron_ext.config.shape import Shape
from megatron_ext.ops.kernels import KERNELS, rank_kernels
from megatron_ext.planner.frameworks import ENGINES
from megatron_ext.planner.hardware import profile
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import BUDGET_SHARE, peak_memory
from megatron_ext.training.flags.parser import Flags
from megatron_ext.training.processes.communicators import create_communicator
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.resolving.precision import FP32_SUMS
from megatron_ext.training.resolving.settings import Candidates
from megatron_ext.training.tuning.fast_paths import SWITCHES, LayerSizes, wanted_paths
from megatron_ext.util.errors import UsageError

MICRO_BATCHES_A_STAGE = 4  # which keeps a pipeline's bubble under a fifth of the step
NOT_STORED = ("free_bytes", "total_bytes", "shape", "summed_rows")  # of a budget, in a checkpoint
MOST_TOKENS = 2**17  # on a rank at a time: the host is long since idle, and indices fit 32 bits
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Card(NamedTuple):
    """This rank's device. Only a GPU has the rest."""

    device: torch.device
    name: str = ""
    capability: tuple[int, int] | None = None
    free_bytes: float = 0  # the fewest that any rank has to itself
    total_bytes: float = 0


def describe_card(ranks: Ranks, device: torch.device) -> Card:
    """Return this GPU's name and the least free memory of any rank. Collective."""
    if device.type != "cuda":
        return Card(device)
    create_communicator(dist.group.WORLD, device)  # which loads NCCL's kernels, and takes memory
    gpu = torch.cuda.get_device_properties(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    found = ranks.gather((str(gpu.uuid), torch.cuda.mem_get_info(device)[0] + cached))
    sharers = Counter(card for card, _ in found)
    free_bytes = min(free / sharers[card] for card, free in found)
    return Card(device, gpu.name, (gpu.major, gpu.minor), free_bytes, gpu.total_memory)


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
    fast_paths: str  # with spaces between them
    optimizer: str = "adam"
    adafactor_beta1: float = 0.0
    total_bytes: float = 0  # of the card, which decides how many logits the loss keeps
    summed_rows: int = 0  # of the largest step, if its micro-batches decide on fp32 sums

    def sums_by_rule(self, layout: Layout) -> bool:
        """Tell whether this micro-batch size would switch fp32 sums on."""
        return needs_fp32_sums(self.precision, replace(layout, global_batch_size=self.summed_rows))

    def fits(self, layout: Layout, keeps_scores: bool) -> bool:
        """Tell whether the planner's memory model leaves room.

        Its allowance for CUDA and NCCL is taken from memory that was free with CUDA's context and
        the world's communicator in place, so all of it is left for the other communicators.
        """
        # Of a cluster, memory depends only on its having GPUs, and on their size.
        gib = max(self.free_bytes, self.total_bytes) / 2**30
        job = Job(
            replace(profile("a100-80gb-x8"), gpu_memory_gib=gib),
            self.shape,
            self.seq_length,
            layout,
            self.precision,
            self.recompute,
            framework=replace(ENGINES[self.engine], dropout=self.dropout),
            optimizer=self.optimizer,
            adafactor_beta1=self.adafactor_beta1,
            fp32_gradients=self.fp32_gradients or self.sums_by_rule(layout),
            fast_paths=frozenset(self.fast_paths.split()),
        )
        kernels = ["softmax"] if keeps_scores else ["triton", "flex"]  # they copy different inputs
        needed = max(peak_memory(replace(job, kernel=name)).needed for name in kernels)
        return needed <= BUDGET_SHARE * self.free_bytes

    def with_affordable_sums(self, layout: Layout, keeps_scores: bool) -> MemoryBudget:
        """Give up the rule of fp32 sums if they alone keep this layout from fitting."""
        in_fp16 = replace(self, summed_rows=0)
        is_too_dear = not self.fits(layout, keeps_scores) and in_fp16.fits(layout, keeps_scores)
        return in_fp16 if is_too_dear else self

    def largest_micro_batch(self, layout: Layout, keeps_scores: bool, eval_rows: int) -> int:
        """The largest that fits, keeps a pipeline full, and divides a validation's `eval_rows`."""
        fewest = layout.pp * MICRO_BATCHES_A_STAGE // layout.chunks if layout.pp > 1 else 1

        def suits(larger: Layout) -> bool:
            return larger.micro_batches >= fewest and self.fits(larger, keeps_scores)

        return _largest(layout, MOST_TOKENS * layout.cp // self.seq_length, eval_rows, suits)


def _largest(
    layout: Layout, most: int, eval_rows: int, suits: Callable[[Layout], bool] = bool
) -> int:
    """Return the largest micro-batch that divides both batches, and gives each stage one."""
    for size in range(min(most, layout.global_batch_size), 1, -1):
        larger = replace(layout, micro_batch_size=size)
        is_even = math.gcd(larger.global_batch_size, eval_rows) % larger.batch_multiple == 0
        if is_even and larger.micro_batches >= larger.pp and suits(larger):
            return size
    return 1


def check_precision(flags: Flags, capability: tuple[int, int] | None) -> None:
    if flags.bf16 and capability is not None and capability < (8, 0):
        raise UsageError(
            "--bf16 needs an A100 or newer, and this GPU is sm_{}{}: use --fp16".format(*capability)
        )


def choose_for_device(
    flags: Flags,
    shape: Shape,
    layout: Layout,
    card: Card,
    stored: TrainingRecord | None,
    fp32_sums: bool | None,
) -> tuple[Flags, Candidates]:
    """Fill in the micro-batch and fp32 sums. A resume on the same kind of GPU keeps its choices.

    Under a batch size schedule, `layout` has the sizes' common divisor as its global batch size.
    Where `fp32_sums` is None, the number of micro-batches decides, if the memory allows.
    """
    check_precision(flags, card.capability)
    flags = flags.filled({}, {FP32_SUMS: bool(fp32_sums)})
    sizes = _sizes(flags, shape, layout, card.device)
    budget = _budget(flags, sizes, card, _fast_paths(flags, card.device))
    if fp32_sums is None:
        budget = replace(budget, summed_rows=flags.global_batch_size)
    kept: dict[str, Any] = {}
    if stored and card.name:
        as_stored = _with_stored_paths(budget, flags, stored)
        if stored.choices.get("made_for") == _made_for(as_stored, layout, card):
            kept, budget = stored.choices, as_stored

    if card.name and not kept and budget.summed_rows:
        smallest = replace(layout, micro_batch_size=flags.micro_batch_size or 1)
        budget = budget.with_affordable_sums(smallest, _keeps_scores(flags, sizes))
    size, reason = _micro_batch(flags, sizes, layout, card, budget, kept)
    chosen = replace(layout, micro_batch_size=size)
    if budget.sums_by_rule(chosen):
        flags, budget = flags.filled({}, {FP32_SUMS: True}), replace(budget, fp32_gradients=True)
    is_kept = bool(kept) and flags.attention_kernel == "auto"
    paths = tuple(budget.fast_paths.split())
    return flags.filled({}, {"micro_batch_size": size}), Candidates(
        sizes=_sizes(flags, shape, chosen, card.device),
        kernel=kept["kernel"] if is_kept else flags.attention_kernel,
        kernel_is_kept=is_kept,
        scores_fit=not card.name or budget.fits(chosen, keeps_scores=True),
        fast_paths=paths,
        paths_are_kept=paths != _fast_paths(flags, card.device),
        made_for=_made_for(budget, layout, card),
        micro_batch_reason=reason,
    )


def _micro_batch(
    flags: Flags,
    sizes: LayerSizes,
    layout: Layout,
    card: Card,
    budget: MemoryBudget,
    kept: dict[str, Any],
) -> tuple[int, str]:
    """Return the micro-batch size, and the summary's reason for it."""
    if flags.micro_batch_size:
        return flags.micro_batch_size, ""
    if kept:
        return kept["micro_batch_size"], " (as in the checkpoint)"
    eval_rows = 0 if flags.eval_micro_batch_size else flags.eval_global_batch_size or 0
    if card.name and layout.even_stages:
        size = budget.largest_micro_batch(layout, _keeps_scores(flags, sizes), eval_rows)
        return size, f" (chosen for {card.free_bytes / 2**30:.0f} GiB of free memory)"
    preset = PRESETS[flags.preset]
    most = preset.micro_batch_size * preset.seq_length // flags.seq_length
    return _largest(layout, most, eval_rows), ""


def _keeps_scores(flags: Flags, sizes: LayerSizes) -> bool:
    """Tell whether every kernel that the run could take keeps `[s, s]` scores."""
    kernels = rank_kernels(flags.attention_kernel, sizes.workload)
    return all(KERNELS[name].keeps_scores for name, _ in kernels)


def _made_for(budget: MemoryBudget, layout: Layout, card: Card) -> dict[str, Any]:
    """Return what the choices depend on, as a checkpoint stores it."""
    settings = {name: value for name, value in vars(budget).items() if name not in NOT_STORED}
    return asdict(layout) | {"device": card.name} | settings


def _with_stored_paths(budget: MemoryBudget, flags: Flags, stored: TrainingRecord) -> MemoryBudget:
    """Leave out the fast paths that `auto` offers now, and did not offer to the stored run."""
    was_auto = "fast_paths" not in stored.settings
    if not was_auto or "auto" not in flags.fast_paths:
        return budget
    had = stored.choices.get("made_for", {}).get("fast_paths", "").split()
    had += [path for name, path in SWITCHES.items() if name in stored.settings]
    paths = [name for name in budget.fast_paths.split() if name in had]
    return replace(budget, fast_paths=" ".join(paths))


def _fast_paths(flags: Flags, device: torch.device) -> tuple[str, ...]:
    applies = {SWITCHES[name]: False for name in flags.chosen(*SWITCHES)}
    applies.setdefault("rotary", flags.position_embedding_type == "rope")
    applies.setdefault("weight-gradients", flags.engine == "megatron")  # DeepSpeed uses autograd's
    return tuple(name for name in wanted_paths(flags.fast_paths, device) if applies.get(name, True))


def _sizes(flags: Flags, shape: Shape, layout: Layout, device: torch.device) -> LayerSizes:
    dtype = DTYPES[flags.precision]
    in_fp32 = flags.accumulate_allreduce_grads_in_fp32 or (
        flags.bf16 and not flags.grad_reduce_in_bf16
    )
    return LayerSizes(
        shape,
        device,
        dtype,
        torch.float32 if in_fp32 else dtype,
        flags.seq_length,
        layout.micro_batch_size,
        layout.tp,
        layout.sequence_parallel,
        shape.padded_vocab_size(layout.tp, flags.make_vocab_size_divisible_by),
        flags.hidden_dropout,
        flags.attention_dropout,
        bool(flags.eval_iters or flags.recompute_granularity == "full"),
        layout.cp,
    )


def _budget(flags: Flags, sizes: LayerSizes, card: Card, paths: tuple[str, ...]) -> MemoryBudget:
    is_partly = flags.recompute_method == "block"
    return MemoryBudget(
        card.free_bytes,
        sizes.shape,
        flags.seq_length,
        flags.precision,
        flags.engine,
        "none" if is_partly else flags.recompute_granularity or "none",
        bool(flags.hidden_dropout or flags.attention_dropout),
        sizes.gradient_dtype == torch.float32,
        " ".join(paths),
        flags.optimizer,
        flags.values.get("adafactor_beta1", 0.0),
        card.total_bytes,
    )

"""Fitting a run to its device: the micro-batch, and the candidates that start-up will try."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import torch

from megatron_ext.checkpoint.manifest import TrainingRecord
from megatron_ext.config.layout import Layout
from megatron_ext.config.presets import PRESETS
from megatron_ext.config.shape import Shape
from megatron_ext.ops.kernels import KERNELS, rank_kernels
from megatron_ext.planner.frameworks import ENGINES
from megatron_ext.planner.hardware import profile
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import peak_memory
from megatron_ext.training.fast_paths import SWITCHES, LayerSizes, wanted_paths
from megatron_ext.training.flags import Flags
from megatron_ext.training.ranks import Ranks
from megatron_ext.training.settings import Candidates
from megatron_ext.util.errors import UsageError

USABLE_SHARE = 0.95  # of the free memory, beside the planner's own allowance for the allocator
MICRO_BATCHES_A_STAGE = 4  # which keeps a pipeline's bubble under a fifth of the step
NOT_STORED = ("free_bytes", "total_bytes", "shape")  # of a budget, in a checkpoint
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
    """Collective."""
    if device.type != "cuda":
        return Card(device)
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

    def fits(self, layout: Layout, keeps_scores: bool) -> bool:
        """Whether the planner's memory model leaves room."""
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
            fp32_gradients=self.fp32_gradients,
            fast_paths=frozenset(self.fast_paths.split()),
        )
        kernels = ["softmax"] if keeps_scores else ["triton", "flex"]  # they copy different inputs
        needed = max(peak_memory(replace(job, kernel=name)).needed for name in kernels)
        return needed <= USABLE_SHARE * self.free_bytes

    def largest_micro_batch(self, layout: Layout, keeps_scores: bool, eval_rows: int) -> int:
        """The largest that fits, keeps a pipeline full, and divides a validation's `eval_rows`."""
        fewest = layout.pp * MICRO_BATCHES_A_STAGE // layout.chunks if layout.pp > 1 else 1

        def suits(larger: Layout) -> bool:
            return larger.micro_batches >= fewest and self.fits(larger, keeps_scores)

        return _largest(layout, MOST_TOKENS * layout.cp // self.seq_length, eval_rows, suits)


def _largest(
    layout: Layout, most: int, eval_rows: int, suits: Callable[[Layout], bool] = bool
) -> int:
    """Of the sizes that divide the step and `eval_rows`, and give each stage a micro-batch."""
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
    flags: Flags, shape: Shape, layout: Layout, card: Card, stored: TrainingRecord | None
) -> tuple[Layout, Candidates]:
    """The layout with its micro-batch. A resume on the same kind of GPU keeps what it chose.

    Under a batch size schedule, `layout` has the sizes' common divisor as its global batch size.
    """
    check_precision(flags, card.capability)
    paths, sizes = _fast_paths(flags, card.device), _sizes(flags, shape, layout, card.device)
    budget = _budget(flags, sizes, card, paths)
    made_for = asdict(layout) | {"device": card.name}
    made_for |= {k: v for k, v in vars(budget).items() if k not in NOT_STORED}
    is_same = card.name and stored and stored.choices.get("made_for") == made_for
    kept = stored.choices if stored and is_same else {}

    size, reason, preset = flags.micro_batch_size, "", PRESETS[flags.preset]
    eval_rows = 0 if flags.eval_micro_batch_size else flags.eval_global_batch_size or 0
    if not size and kept:
        size, reason = kept["micro_batch_size"], " (as in the checkpoint)"
    elif not size and card.name and layout.even_stages:
        kernels = rank_kernels(flags.attention_kernel, sizes.workload)
        keeps_scores = all(KERNELS[name].keeps_scores for name, _ in kernels)
        size = budget.largest_micro_batch(layout, keeps_scores, eval_rows)
        reason = f" (chosen for {card.free_bytes / 2**30:.0f} GiB of free memory)"
    elif not size:
        most = preset.micro_batch_size * preset.seq_length // flags.seq_length
        size = _largest(layout, most, eval_rows)
    layout = replace(layout, micro_batch_size=size)

    is_kept = bool(kept) and flags.attention_kernel == "auto"
    kernel = kept["kernel"] if is_kept else flags.attention_kernel
    scores_fit = not card.name or budget.fits(layout, keeps_scores=True)
    sizes = replace(sizes, rows=size)
    return layout, Candidates(sizes, kernel, is_kept, scores_fit, paths, made_for, reason)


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

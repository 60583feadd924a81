"""From flags, a preset and a checkpoint to the settings of one run."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch

from megatron_ext.config.layout import Layout
from megatron_ext.config.presets import PRESETS, Preset, nearest_preset
from megatron_ext.config.shape import SHAPE_FIELDS, Shape
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.ops.kernels import KERNELS, Workload, rank_kernels
from megatron_ext.training.fast_paths import wanted_paths
from megatron_ext.training.flags import Flags
from megatron_ext.training.folder import RunFolder
from megatron_ext.training.micro_batch import MemoryBudget, free_memory
from megatron_ext.training.ranks import Ranks
from megatron_ext.training.source import Source
from megatron_ext.training.start import Start, refuse_differences
from megatron_ext.training.watchdog import Watchdog
from megatron_ext.util.errors import UsageError
from megatron_ext.util.markers import run_folder_path

UNEVEN_STAGE_FLAGS = (
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)
UNKEPT = ("free_bytes", "shape")
POSITIVE_FLAGS = """tensor_model_parallel_size pipeline_model_parallel_size micro_batch_size
    global_batch_size num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank
    seq_length seed log_interval keep_checkpoints train_iters train_samples vocab_size
    eval_global_batch_size eval_micro_batch_size distributed_timeout_minutes"""


@dataclass
class Run:
    """What every part of the trainer may rely on."""

    flags: Flags
    ranks: Ranks
    device: torch.device
    folder: RunFolder
    start: Start | None
    source: Source
    shape: Shape
    objective: PrefixLM
    layout: Layout
    watchdog: Watchdog
    budget: MemoryBudget | None  # on a GPU
    made_for: dict[str, Any]  # what the choices of a micro-batch and a kernel depend on
    kept_choices: dict[str, Any]  # those of the checkpoint, if they were made for the same
    micro_batch_reason: str
    kernel: str = "auto"
    warnings: list[str] = field(default_factory=list)

    @property
    def first_step(self) -> int:
        return self.start.step if self.start else 0

    @property
    def dtype(self) -> torch.dtype:
        return torch.half if self.flags.fp16 else torch.bfloat16 if self.flags.bf16 else torch.float

    @property
    def data_order(self) -> dict[str, Any]:
        """What decides which sample an index stands for."""
        order = {name: getattr(self.flags, name) for name in ("seed", "seq_length", "split")}
        return order | {"corpus": self.source.fingerprint}


def run_folder(flags: Flags) -> RunFolder:
    path = run_folder_path(flags.run_dir, flags.save, flags.preset)
    return RunFolder(path, flags.save and Path(flags.save))


def check_ranges(flags: Flags) -> None:
    for name, value in flags.chosen(*POSITIVE_FLAGS.split()).items():
        if value < 1:
            raise UsageError(f"{flags.given[name]} must be at least 1, not {value}")
    if flags.fp16 and flags.bf16:
        raise UsageError("choose one of --fp16 and --bf16")


def settle(
    flags: Flags,
    ranks: Ranks,
    device: torch.device,
    folder: RunFolder,
    start: Start | None,
    source: Source,
) -> Run:
    """Fill in `flags`, and refuse what cannot work or would break a resumed run."""
    stored = start.training if start else {}
    flags.force(**source.flags)
    flags.prefer(
        preset=stored.get("preset", nearest_preset(start.manifest.shape)) if start else "tiny"
    )
    preset = PRESETS[flags.preset]
    shape = _shape(flags, preset, start, source)
    objective = _objective(flags, source)
    layout = _layout(flags, ranks.size, preset, shape, stored)
    _schedule(flags, preset)
    budget, made_for, kept, reason = None, {}, {}, ""
    if device.type == "cuda":
        budget = _budget(flags, ranks, device, shape)
        made_for = asdict(layout) | {"device": torch.cuda.get_device_name(device)}
        made_for |= {name: value for name, value in vars(budget).items() if name not in UNKEPT}
        made_for["micro_batch_size"] = flags.chosen("micro_batch_size").get("micro_batch_size")
        if stored.get("choices", {}).get("made_for") == made_for:
            kept = stored["choices"]
        if "micro_batch_size" not in flags.given and layout.even_stages:
            size, reason = kept.get("micro_batch_size"), " (as in the checkpoint)"
            if not size:
                size = budget.largest_micro_batch(
                    layout, _keeps_scores(flags, device, shape), flags.eval_global_batch_size or 0
                )
                reason = f" (chosen for {budget.free_bytes / 2**30:.0f} GiB of free memory)"
            layout = replace(layout, micro_batch_size=size)
            flags.force(micro_batch_size=size)
    watchdog = Watchdog(ranks.rank, 60 * flags.distributed_timeout_minutes)
    run = Run(
        flags,
        ranks,
        device,
        folder,
        start,
        source,
        shape,
        objective,
        layout,
        watchdog,
        budget,
        made_for,
        kept,
        reason,
    )
    if start and start.resumes:
        refuse_differences(
            start,
            asdict(start.manifest.objective) | stored["data_order"],
            asdict(objective) | run.data_order,
        )
        if not (flags.no_load_optim or flags.skip_train) and stored["optimizer"] != flags.optimizer:
            raise UsageError(
                f"{start.folder} has no state for --optimizer {flags.optimizer}: "
                "--no-load-optim goes on with a fresh one"
            )
    return run


def _budget(flags: Flags, ranks: Ranks, device: torch.device, shape: Shape) -> MemoryBudget:
    is_partly = flags.recompute_method == "block"
    return MemoryBudget(
        free_memory(ranks, device),
        shape,
        flags.seq_length,
        "fp16" if flags.fp16 else "bf16" if flags.bf16 else "fp32",
        flags.engine,
        "none" if is_partly else flags.recompute_granularity or "none",
        bool(flags.hidden_dropout or flags.attention_dropout),
        flags.accumulate_allreduce_grads_in_fp32,
        "activation" in wanted_paths(flags.fast_paths, device),
    )


def _keeps_scores(flags: Flags, device: torch.device, shape: Shape) -> bool:
    dtype = torch.half if flags.fp16 else torch.bfloat16 if flags.bf16 else torch.float
    work = Workload(device, dtype, shape.kv_channels, flags.attention_dropout > 0, flags.seq_length)
    return all(KERNELS[name].keeps_scores for name, _ in rank_kernels(flags.attention_kernel, work))


def _shape(flags: Flags, preset: Preset, start: Start | None, source: Source) -> Shape:
    asked = flags.chosen(*SHAPE_FIELDS) | {"vocab_size": source.vocab_size}
    if flags.group_query_attention:
        asked["num_query_groups"] = flags.num_query_groups
    if flags.use_rotary_position_embeddings:
        asked["position_embedding_type"] = "rope"
    if start is None:
        flags.prefer(seq_length=min(preset.seq_length, flags.max_position_embeddings or 2**31))
        shape = preset.shape(**{"max_position_embeddings": flags.seq_length} | asked)
    else:
        shape = start.manifest.shape
        if start.training.get("preset", flags.preset) != flags.preset:
            sizes = ("num_layers", "hidden_size", "num_attention_heads")
            asked = {name: getattr(preset, name) for name in sizes} | asked
        refuse_differences(start, asdict(shape), asked)
        order = start.training.get("data_order", {})
        flags.prefer(seq_length=order.get("seq_length", shape.max_position_embeddings))
    flags.force(**asdict(shape))
    flags.force(group_query_attention=shape.num_query_groups != shape.num_attention_heads)
    return shape


def _objective(flags: Flags, source: Source) -> PrefixLM:
    values = {f.name: getattr(flags, f.name) for f in fields(PrefixLM) if f.name != "eod_id"}
    splits = flags.reset_attention_mask or flags.reset_position_ids or flags.eod_mask_loss
    objective = PrefixLM(**values, eod_id=source.eod_id if splits else None)
    if flags.seq_length + 1 < 2 * objective.block_size:
        raise UsageError(
            f"--block-size {objective.block_size} is too large at --seq-length {flags.seq_length}: "
            f"use at most {(flags.seq_length + 1) // 2}"
        )
    return objective


def _layout(
    flags: Flags, ranks: int, preset: Preset, shape: Shape, stored: dict[str, Any]
) -> Layout:
    implied = "full" if flags.use_megatron_fsdp else "optimizer"
    if flags.use_megatron_fsdp or flags.use_distributed_optimizer:
        flags.prefer(sharding=implied)
        if flags.sharding not in (implied, "full"):
            raise UsageError(f"--sharding {flags.sharding} contradicts Megatron's sharding flag")
    if flags.optimizer == "sgd":
        flags.prefer(sharding="none")
        if flags.sharding != "none":
            raise UsageError("Megatron shards Adam alone: --optimizer sgd needs --sharding none")
    pp = flags.pipeline_model_parallel_size
    chunks = flags.num_virtual_stages_per_pipeline_rank or 1
    if layers := flags.num_layers_per_virtual_pipeline_stage:
        chunks = max(1, shape.num_layers // pp // layers)
    layout = Layout(
        ranks,
        flags.micro_batch_size or 1,
        flags.global_batch_size or stored.get("global_batch_size", preset.global_batch_size),
        flags.tensor_model_parallel_size,
        pp,
        chunks,
        flags.sharding,
        flags.sequence_parallel,
        even_stages=not flags.chosen(*UNEVEN_STAGE_FLAGS),
    )
    if flags.step_batch_size_schedule or flags.rampup_batch_size:
        raise UsageError(
            "a batch size schedule is not supported: resume with a new --global-batch-size"
        )
    if not (flags.global_batch_size or stored):
        multiple = layout.batch_multiple
        layout = replace(
            layout, global_batch_size=-(-preset.global_batch_size // multiple) * multiple
        )
    if not flags.micro_batch_size:
        layout = _largest_micro_batch(
            layout, preset.micro_batch_size * preset.seq_length // flags.seq_length
        )
    if problems := layout.problems(shape, flags.seq_length):
        raise UsageError("\n".join(problems))
    flags.force(
        micro_batch_size=layout.micro_batch_size, global_batch_size=layout.global_batch_size
    )
    return layout


def _largest_micro_batch(layout: Layout, most: int) -> Layout:
    """A pipeline should have a micro-batch for each of its stages."""
    for size in range(most, 1, -1):
        larger = replace(layout, micro_batch_size=size)
        if (
            larger.global_batch_size % larger.batch_multiple == 0
            and larger.micro_batches >= larger.pp
        ):
            return larger
    return layout


def _schedule(flags: Flags, preset: Preset) -> None:
    """Appendix B of the GPT-3 paper, at the preset's rate."""
    step_tokens = flags.global_batch_size * flags.seq_length
    if not flags.train_samples:
        flags.prefer(train_iters=max(1, preset.train_tokens // step_tokens))
    if not flags.chosen("lr_warmup_iters", "lr_warmup_samples"):
        flags.prefer(lr_warmup_fraction=preset.lr_warmup_fraction)
    flags.prefer(lr=preset.lr, lr_decay_style="cosine", adam_beta2=0.95, weight_decay=0.1)
    flags.prefer(min_lr=flags.lr / 10, hidden_dropout=0.0, attention_dropout=0.0, eval_iters=4)
    flags.prefer(
        log_interval=preset.log_interval,
        eval_interval=preset.eval_interval,
        save_interval=preset.save_interval,
    )
    last_step = flags.train_iters or flags.train_samples // flags.global_batch_size
    if last_step in flags.iterations_to_skip:
        raise UsageError(f"--iterations-to-skip holds the last step, {last_step}: shorten the run")

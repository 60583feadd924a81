"""The defaults of a fine-tune, which follow from its data and its model, and LoRA's settings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from megatron_ext.checkpoint.lora import AdaptedBase
from megatron_ext.config.flags import Flags
from megatron_ext.config.lora import Lora
from megatron_ext.config.run import Run
from megatron_ext.config.shape import Shape
from megatron_ext.data.reader import CheckedDataset
from megatron_ext.data.splits import RANDOM, share_of
from megatron_ext.training.processes.device import DeviceFacts
from megatron_ext.training.resolving.course import LENGTH, RAMP, WARM_UP
from megatron_ext.training.resolving.source import Source
from megatron_ext.training.resolving.start import StartingPoint
from megatron_ext.util.errors import UsageError

# TRL and torchtune take 2e-5 for models of width 4,096, and about ten times that under LoRA.
# Adam's best rate falls with the width (Yang et al. 2022).
RATE_BY_WIDTH, HIGHEST_RATE, ADAPTER_RATE_FACTOR = 2e-5 * 4096, 3e-4, 10
LENGTH_MULTIPLE, TEXT_LENGTH = 64, 2048
STEPS_AN_EPOCH, FEWEST_PAIRS, MOST_PAIRS = 64, 8, 128  # the last two in a step
EPOCHS, FEW_STEPS = 2, 1000  # an epoch of more steps is taken once
STEPS_FOR_A_PREFIX = 32  # a causal model first gets worse with one: see docs/results.md
HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 2000
VALIDATIONS, MOST_EVAL_ITERS = 4, 50
# A resume takes the other defaults from the stored course and order of the data.
KEPT = ("weight_decay", "eval_iters", "eval_interval", "save_interval", "log_interval")


def fine_tuning_defaults(
    flags: Flags, start: StartingPoint | None, source: Source, batch_multiple: int
) -> dict[str, Any]:
    """Return a value for each flag that a fine-tune on pairs, or under LoRA, leaves open."""
    if start and start.training:
        return {name: x for name, x in start.training.fine_tuning.items() if name in KEPT}
    has_pairs = source.flags.get("objective", flags.objective) == "pairs"
    if not (start and source.training and (has_pairs or flags.lora_rank)) or flags.preset:
        return {}
    shape, sizes = start.manifest.shape, _sizes(source.training)
    usual = int(sizes.max()) if has_pairs else min(TEXT_LENGTH, sizes.sum() // STEPS_AN_EPOCH)
    context = flags.max_position_embeddings or shape.max_position_embeddings
    length = flags.seq_length or min(context, _rounded_up(int(usual), LENGTH_MULTIPLE))
    found: dict[str, Any] = {"seq_length": length}
    split = source.flags.get("split", flags.split)
    if has_pairs and "split" in source.flags:
        percent = float(f"{100 * min(HELD_OUT_SHARE, MOST_HELD_OUT / len(sizes)):.1g}")
        shares = (np.format_float_positional(x, 9, trim="-") for x in (100 - percent, percent, 0))
        split = found["split"] = RANDOM + ",".join(shares)
    rows, held_out = (
        _rows(each, length, has_pairs) * len(share_of(split, number, len(each))) / len(each)
        for number, each in enumerate([sizes, _sizes(source.validation or source.training)])
    )
    pairs_a_row = max(1, length / sizes.mean()) if has_pairs else FEWEST_PAIRS
    usual = np.clip(rows / STEPS_AN_EPOCH, FEWEST_PAIRS / pairs_a_row, MOST_PAIRS / pairs_a_row)
    usual = 2 ** round(math.log2(max(1, min(usual, rows))))
    batch = flags.global_batch_size or _rounded_up(usual, batch_multiple)
    if not flags.chosen(*RAMP):
        found["global_batch_size"] = batch
    if not flags.chosen(*LENGTH):
        found["epochs"] = EPOCHS if rows / batch < FEW_STEPS else 1
        if _teaches_a_prefix(flags, start, length):
            needed = math.ceil(STEPS_FOR_A_PREFIX * batch / max(1, rows))
            found["epochs"] = max(found["epochs"], needed)
    samples = flags.train_samples or (flags.epochs or found.get("epochs", 0)) * rows
    interval = math.ceil((flags.train_iters or samples / batch) / VALIDATIONS) or 1
    found |= _rate(flags, shape) | {"weight_decay": 0.0, "eval_interval": interval}
    found |= {"eval_iters": int(np.clip(math.ceil(held_out / batch), 1, MOST_EVAL_ITERS))}
    found |= {} if flags.save_retain_interval else {"save_interval": interval}
    found["log_interval"] = 1 if interval < FEW_STEPS else 10
    return {name: value for name, value in found.items() if name not in flags.given}


def _sizes(corpora: list[tuple[str, str]]) -> np.ndarray:
    """Count the positions of each document."""
    datasets = [CheckedDataset(prefix) for prefix, _ in corpora]
    return np.concatenate([each.lengths(0, len(each)) for each in datasets]).astype(np.int64) - 1


def _rows(sizes: np.ndarray, length: int, has_pairs: bool) -> float:
    """Estimate the rows that documents fill. No pair is cut, so two long ones cannot share one."""
    return max(int(sizes.sum()) / length, int((sizes > length / 2).sum()) if has_pairs else 0)


def _teaches_a_prefix(flags: Flags, start: StartingPoint, length: int) -> bool:
    stays_causal = flags.prefix_length == "none" or flags.draft_adapter_rank
    return start.manifest.objective.prompt_prefix(length) == 1 and not stays_causal


def _rounded_up(value: int, multiple: int) -> int:
    return max(1, math.ceil(value / multiple)) * multiple


def _rate(flags: Flags, shape: Shape) -> dict[str, float]:
    rate = min(HIGHEST_RATE, RATE_BY_WIDTH / shape.hidden_size)
    rate *= ADAPTER_RATE_FACTOR if flags.lora_rank or flags.draft_adapter_rank else 1
    warm_up = {} if flags.chosen(*WARM_UP) else {"lr_warmup_fraction": 0.05}
    return {"lr": float(f"{rate:.1g}")} | warm_up


def describe_fine_tuning(defaults: Mapping[str, Any]) -> dict[str, str]:
    """Return the summary's line on what was chosen."""
    words = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in defaults.items())
    if defaults.get("epochs", 0) > EPOCHS:
        words += "; the further epochs teach it the prefix, so try --prefix-length none too"
    return {"fine-tune": f"chosen for this data and model: {words}"} if defaults else {}


def lora_defaults(flags: Flags, start: StartingPoint | None, gpu: DeviceFacts) -> dict[str, Any]:
    """Keep a stored run's adapters, and on a GPU hold their frozen model in 16 bits."""
    found: dict[str, Any] = {}
    if start and start.resumes and start.base:
        found = {"lora_rank": start.base.lora.rank, "lora_alpha": start.base.lora.alpha}
    is_open = flags.precision == "fp32" and not flags.fp32
    if (found or flags.lora_rank) and is_open and gpu.capability:
        found["bf16" if gpu.capability >= (8, 0) else "fp16"] = True
    return found


def adapted_base(flags: Flags, shape: Shape, start: StartingPoint | None) -> AdaptedBase | None:
    """Return what LoRA adapts. Embeddings that have grown learn too, or new rows would be alike."""
    if not (start and flags.lora_rank):
        return None
    if start.resumes:
        return start.base
    is_longer = shape.max_position_embeddings > start.manifest.shape.max_position_embeddings
    has_grown = start.added_rows or (
        is_longer and shape.position_embedding_type == "learned_absolute"
    )
    return AdaptedBase.at(start.folder, Lora(flags.lora_rank, flags.lora_alpha, bool(has_grown)))


def require_a_base(flags: Flags, start: StartingPoint | None) -> None:
    """Refuse LoRA on new weights. A dry run allows it, to show what fits before any download."""
    if flags.lora_rank and start is None:
        raise UsageError("--lora-rank freezes the model, so it needs --pretrained-checkpoint")


def lora_mistakes(flags: Flags, start: StartingPoint | None) -> Iterator[str]:
    if flags.optimizer == "muon" and (flags.lora_rank or flags.draft_adapter_rank):
        yield "--optimizer muon updates the layers' own matrices, which are frozen here: use adam"
    if not flags.lora_rank:
        return
    asked = (flags.lora_rank, flags.lora_alpha)
    if start and start.resumes and (start.base and start.base.lora[:2]) != asked:
        yield (
            f"cannot continue from {start.folder} with another --lora-rank or --lora-alpha: drop "
            "them, or start anew in another --run-dir"
        )
    if flags.draft_adapter_rank:
        yield "choose one of --lora-rank and --draft-adapter-rank, and train the other afterwards"


def describe_lora(run: Run, base: AdaptedBase | None) -> dict[str, str]:
    if base is None:
        return {}
    learning = f"{run.learned_parameters:,} parameters learn"
    learning += ", with the grown embeddings" * base.lora.trains_embeddings
    rank = f"rank {base.lora.rank}, alpha {base.lora.alpha:g}"
    return {"lora": f"{rank}: {learning}; the checkpoints need {base.folder}"}

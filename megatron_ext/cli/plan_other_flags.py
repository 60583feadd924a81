"""Accept, name or refuse the training flags that are no part of a `Run`.

The trainer's own parser reads them, which imports torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from megatron_ext.config.describe import UNEVEN_STAGE_FLAGS, choose_sharding
from megatron_ext.config.flags import Flags
from megatron_ext.util.errors import UsageError

# What the planner reads of them, where none is given.
DEFAULTS = {"objective": "prefix"} | dict.fromkeys(
    (
        "prefix_length",
        "load",
        "pretrained_checkpoint",
        "eval_micro_batch_size",
        "eval_global_batch_size",
    )
)
# These patterns bear on neither the memory nor the time of a step.
COSTLESS = """run_dir seed .*corpus .*data.*path mock_data split reweight num_workers tokenizer_.*
    (vocab|merge)_file train_(iters|samples) epochs exit_.* (min_)?lr(_.*)? weight_decay clip_grad
    (adam|sgd)_.* init_method_std .*loss_scale.* hysteresis loss_on_targets_only (async_)?save.*
    keep_checkpoints no_(save|load)_optim finetune eval_(iters|interval|global_batch_size)
    log_(interval|throughput) (tensorboard|wandb|distributed)_.* on_divergence spike_patience notify
    draft_weight"""
# These do bear on them. Each stands under what the figures assume in its place.
NOT_MODELLED = {
    "the figures are those of the prefix objective, with a uniform prefix, blocks of one token "
    "and no packed documents": """objective prefix_length block_size causal_fraction .*noise_.*
        denoisers reset_.* eod_mask_loss draft_labels""",
    "the figures are those of a step at the full batch size": "rampup_batch_size",
    "the figures are those of training, without validation": "eval_micro_batch_size",
    "the figures follow --recompute-granularity, one layer at a time": "recompute_.*",
    "the figures are those of the overlap that the trainer has by default": "overlap_.*",
    "the shape is the flags', and --model reads a checkpoint's": "load pretrained_checkpoint",
    "the figures are those of a run without it": ".*",
}
# With these a figure would mislead. Each stands under the reason and the remedy.
REFUSED = {
    "it gives all stages as many layers, so drop the flag": " ".join(UNEVEN_STAGE_FLAGS),
    "give the last size as --global-batch-size": "step_batch_size_schedule",
    "give the file's batch, precision and ZeRO stage as flags": "deepspeed_config",
}


def with_other_flags(flags: Flags, words: Sequence[str]) -> tuple[Flags, dict[str, str], list[str]]:
    """Add the trainer's flags in `words`.

    Also return what the figures assume in place of each, and the words that are unknown.
    """
    from megatron_ext.training.flags.parser import full_parser
    from megatron_ext.training.flags.support import classify, matches

    others, mistakes, unknown = full_parser().read(words)
    not_modelled = {}
    for name, flag in others.given.items():
        verdict = classify(name, flags.engine, choose_sharding(flags))
        if remedy := next((text for text, each in REFUSED.items() if matches(each, name)), None):
            mistakes.append(f"the planner cannot model {flag}: {remedy}")
        elif matches(COSTLESS, name) or (verdict and verdict.kind == "harmless"):
            continue
        elif verdict is None or verdict.kind == "honoured":
            not_modelled[flag] = next(x for x, each in NOT_MODELLED.items() if matches(each, name))
        elif others.values[name] != others.defaults[name]:
            mistakes.append(f"{flag} is not supported: {verdict.reason}")
    if mistakes:
        raise UsageError("\n".join(mistakes))
    values, given = (
        {**flags.values, **others.chosen(*others.given)},
        {**flags.given, **others.given},
    )
    return replace(flags, values=values, given=given), not_modelled, unknown

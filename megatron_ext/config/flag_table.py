"""The flags that describe a run, each with its options for `argparse`.

`describe.py` reads these and no others. The trainer takes the first two tables from Megatron's own
parser, and a test holds them equal to it. The planner has no torch, and builds its parser here.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from megatron_ext.config.course import PREFIX_FROM
from megatron_ext.config.engines import DEFAULT_ENGINE, ENGINES
from megatron_ext.config.fast_paths import FAST_PATHS
from megatron_ext.config.gradients import FP32_SUMS_FROM
from megatron_ext.config.layout import SHARDINGS
from megatron_ext.config.lora import LORA_ALPHA
from megatron_ext.config.presets import PRESETS

FlagTable = Mapping[str, Mapping[str, Any]]
COUNT, NUMBER, SWITCH = {"type": int}, {"type": float}, {"action": "store_true"}


def _turns_off(name: str) -> dict[str, Any]:
    return {"action": "store_false", "dest": name}


# Megatron's flags for the fields of `Shape`. One that is given wins over a preset.
SHAPE_FLAGS: FlagTable = {
    "--position-embedding-type": {"choices": ("learned_absolute", "rope", "relative", "none")},
    "--normalization": {"choices": ("LayerNorm", "RMSNorm")},
    "--num-layers": COUNT,
    "--hidden-size": COUNT,
    "--num-attention-heads": COUNT,
    "--vocab-size": COUNT,
    "--max-position-embeddings": COUNT,
    "--ffn-hidden-size": COUNT,
    "--kv-channels": COUNT,
    "--num-query-groups": {**COUNT, "default": 1},
    "--rotary-base": COUNT,
    "--rotary-seq-len-interpolation-factor": COUNT,
    "--encoder-num-layers": COUNT,
    "--decoder-num-layers": COUNT,
    "--relative-attention-num-buckets": {**COUNT, "default": 32},
    "--relative-attention-max-distance": {**COUNT, "default": 128},
    "--rotary-percent": NUMBER,
    "--rope-scaling-factor": NUMBER,
    "--norm-epsilon": {**NUMBER, "dest": "layernorm_epsilon"},
    "--rotary-interleaved": SWITCH,
    "--use-rope-scaling": SWITCH,
    "--add-qkv-bias": SWITCH,
    "--qk-layernorm": SWITCH,
    "--swiglu": SWITCH,
    "--squared-relu": SWITCH,
    "--openai-gelu": SWITCH,
    "--untie-embeddings-and-output-weights": SWITCH,
    "--disable-bias-linear": _turns_off("add_bias_linear"),
}

# Megatron's other flags that bear on a `Run`, with its defaults.
MEGATRON_FLAGS: FlagTable = {
    "--group-query-attention": SWITCH,
    "--use-rotary-position-embeddings": SWITCH,
    "--make-vocab-size-divisible-by": {**COUNT, "default": 128},
    "--seq-length": COUNT,
    "--micro-batch-size": COUNT,
    "--global-batch-size": COUNT,
    "--tensor-model-parallel-size": {**COUNT, "default": 1},
    "--context-parallel-size": {**COUNT, "default": 1},
    "--pipeline-model-parallel-size": {**COUNT, "default": 1},
    "--num-virtual-stages-per-pipeline-rank": COUNT,
    "--num-layers-per-virtual-pipeline-stage": COUNT,
    "--sequence-parallel": SWITCH,
    "--use-distributed-optimizer": SWITCH,
    "--use-megatron-fsdp": SWITCH,
    "--fp16": SWITCH,
    "--bf16": SWITCH,
    "--fp8-format": {"choices": ("e4m3", "hybrid"), "dest": "fp8"},
    "--accumulate-allreduce-grads-in-fp32": SWITCH,
    "--grad-reduce-in-bf16": SWITCH,
    "--recompute-granularity": {"choices": ("full", "selective")},
    "--recompute-method": {"choices": ("uniform", "block")},
    "--hidden-dropout": {**NUMBER, "default": 0.1},
    "--attention-dropout": {**NUMBER, "default": 0.1},
    "--optimizer": {"default": "adam"},
    "--no-gradient-accumulation-fusion": _turns_off("gradient_accumulation_fusion"),
    "--no-bias-gelu-fusion": _turns_off("bias_gelu_fusion"),
    "--no-bias-swiglu-fusion": _turns_off("bias_swiglu_fusion"),
    "--no-bias-dropout-fusion": _turns_off("bias_dropout_fusion"),
    "--no-rope-fusion": _turns_off("apply_rope_fusion"),
}

# This package's own. Each architecture, objective and optimizer may declare more.
OWN_FLAGS: FlagTable = {
    "--preset": {
        "choices": PRESETS,
        "metavar": "NAME",
        "help": f"{', '.join(PRESETS)} (default: tiny)",
    },
    "--architecture": {"default": "decoder", "help": "default: decoder"},
    "--prefix-from": {
        **NUMBER,
        "metavar": "F",
        "help": f"train causally for the first share F of the run (default: {PREFIX_FROM} for new "
        "weights if no flag names a prefix, which also makes the schedule WSD; otherwise 0)",
    },
    "--draft-tokens": {
        **COUNT,
        "default": 0,
        "metavar": "K",
        "help": "learn to propose K tokens beyond the next one, which generation verifies",
    },
    "--draft-anchors": {
        **COUNT,
        "metavar": "N",
        "help": "positions of a row that get drafts (default: an eighth of --seq-length)",
    },
    "--draft-adapter-rank": {
        **COUNT,
        "default": 0,
        "metavar": "R",
        "help": "freeze the model, and learn only to draft, in adapters of rank R",
    },
    "--lora-rank": {
        **COUNT,
        "metavar": "R",
        "help": "freeze --pretrained-checkpoint, and learn low-rank matrices of rank R beside it",
    },
    "--lora-alpha": {
        **NUMBER,
        "default": LORA_ALPHA,
        "metavar": "A",
        "help": f"their product is scaled by A / R (default: {LORA_ALPHA:g})",
    },
    "--fp32": {**SWITCH, "help": "the default, except under LoRA on a GPU and in the planner"},
    "--sharding": {"choices": SHARDINGS, "default": "optimizer", "help": "default: optimizer"},
    "--engine": {"choices": ENGINES, "default": DEFAULT_ENGINE, "help": "default: megatron"},
    "--attention-kernel": {"default": "auto", "help": "default: auto"},
    "--fast-paths": {
        "nargs": "+",
        "choices": ("auto", "all", "none", *FAST_PATHS),
        "default": ["auto"],
        "metavar": "NAME",
        "help": f"auto (all that a GPU can run), all, none, or some of: {', '.join(FAST_PATHS)}",
    },
    "--no-accumulate-allreduce-grads-in-fp32": {
        **_turns_off("accumulate_allreduce_grads_in_fp32"),
        "default": False,
        "help": f"with --fp16, sum gradients in fp16 even from {FP32_SUMS_FROM} micro-batches on",
    },
}


def add_flags(
    parser: Any, table: FlagTable, choices: Mapping[str, Collection[str]] | None = None
) -> None:
    """Add a table's flags to a parser. `choices` lists the members of a seam, by their flag."""
    for flag, options in table.items():
        members = {"choices": choices[flag]} if choices and flag in choices else {}
        parser.add_argument(flag, **options, **members)

"""Turn the training flags of `sagpt plan` into a `Question`. What they do not give stays blank."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from megatron_ext.config.architectures import find_architecture
from megatron_ext.config.describe import (
    asked_shape,
    choose_sharding,
    describe_run,
    usual_prefix_from,
)
from megatron_ext.config.flags import Flags
from megatron_ext.config.layout import Layout
from megatron_ext.config.presets import PRESETS, nearest_preset
from megatron_ext.config.shape import Shape
from megatron_ext.planner.hardware import Cluster
from megatron_ext.planner.predict import offered_paths
from megatron_ext.planner.question import DEFAULT_PRESET, Question
from megatron_ext.util.errors import UsageError

FP32_SUMS = "accumulate_allreduce_grads_in_fp32"
# The blanks of a `Question` that one flag fills, by the name that the flag is stored under.
BLANKS = {
    "tensor_model_parallel_size": "tp",
    "context_parallel_size": "cp",
    "pipeline_model_parallel_size": "pp",
    "num_virtual_stages_per_pipeline_rank": "chunks",
    "num_layers_per_virtual_pipeline_stage": "chunk_layers",
    "sequence_parallel": "sequence_parallel",
    "micro_batch_size": "micro_batch_size",
    "recompute_granularity": "recompute",
}
# The fields that a `Question` takes from the flags' `Run` as they are.
SETTLED = (
    "engine",
    "optimizer",
    "optimizer_options",
    "fast_paths",
    "hidden_dropout",
    "attention_dropout",
    "vocab_multiple",
    "draft_anchors",
    "fp8",
    "lora",
)


def ask(cluster: Cluster, flags: Flags) -> tuple[Question, Flags]:
    """Return the question, and the flags with its dtype and what `--model` adds to them."""
    model, flags = _model(flags)
    dtype = flags.precision if flags.fp16 or flags.bf16 or flags.fp32 else None
    bare = Question(cluster, **model, dtype=dtype, attention_kernel=flags.attention_kernel)
    flags = flags.filled({}, {name: bare.precision == name for name in ("fp16", "bf16")})
    run = describe_run(flags, bare.shape, bare.length, Layout(1, 1, 1), offered_paths(cluster))

    fields = {name: getattr(run, name) for name in SETTLED}
    fields |= {BLANKS[name]: value for name, value in flags.chosen(*BLANKS).items()}
    if flags.chosen("sharding", "use_distributed_optimizer", "use_megatron_fsdp"):
        fields["sharding"] = choose_sharding(flags)
    fields["prefix_from"] = _prefix_from(flags, bare.shape)
    if FP32_SUMS in flags.given and not flags.values[FP32_SUMS] and not flags.fp16:
        raise UsageError(f"{flags.given[FP32_SUMS]} needs --fp16")
    if FP32_SUMS in flags.given or (flags.bf16 and flags.grad_reduce_in_bf16):
        fields["fp32_gradients"] = run.fp32_gradients
    return replace(bare, global_batch_size=flags.global_batch_size, **fields), flags


def _prefix_from(flags: Flags, shape: Shape) -> float:
    """Return the share of the run that has no prefixes. Trained weights get them at once."""
    if flags.prefix_length == "none":
        return 1.0
    is_new = not (flags.load or flags.pretrained_checkpoint)
    return flags.chosen("prefix_from").get("prefix_from", is_new * usual_prefix_from(flags, shape))


def _model(flags: Flags) -> tuple[dict[str, Any], Flags]:
    """Return the fields of a `Question` that describe the model. A flag wins over `--model`."""
    preset, sizes, length = flags.preset, asked_shape(flags), flags.seq_length
    if not flags.model:
        if not preset and sizes.keys() >= {"num_layers", "hidden_size", "num_attention_heads"}:
            preset = nearest_preset(PRESETS[DEFAULT_PRESET].shape(**sizes))
        return {"preset": preset or DEFAULT_PRESET, "seq_length": length, "sizes": sizes}, flags
    from megatron_ext.cli.plan_stored_model import plan_defaults

    stored = plan_defaults(flags.model, length)
    model = {name: stored.pop(name) for name in ("preset", "seq_length", "sizes")}
    model |= {"preset": preset or model["preset"], "sizes": _overridden(model["sizes"], sizes)}
    return model, flags.filled(stored, {})


def _overridden(stored: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """Put `asked` over a stored shape, without the stored fields that would no longer suit it."""
    facts = find_architecture(stored["architecture"])
    changed = facts.fields_from_options(asked, stored["num_layers"])
    stale = [name for name, size in facts.depends_on.items() if size in changed]
    if asked.get("architecture", facts.name) != facts.name:
        stale = [*facts.depends_on, *facts.own_fields()]
    return {name: value for name, value in stored.items() if name not in stale} | asked

"""From flags to a `Run`: first its shape, then its layout, then the rest."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from megatron_ext.config.course import PREFIX_FROM
from megatron_ext.config.engines import ENGINES
from megatron_ext.config.fast_paths import SWITCHES, asked_paths
from megatron_ext.config.flags import Flags
from megatron_ext.config.layout import Layout
from megatron_ext.config.lora import Lora
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.config.presets import Preset
from megatron_ext.config.run import Run
from megatron_ext.config.shape import Shape, shape_options

# With one of these, Megatron places the layers on the pipeline's stages by hand.
UNEVEN_STAGE_FLAGS = (
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


def asked_shape(flags: Flags) -> dict[str, Any]:
    """Return the fields of a shape that the given flags set, with an architecture's own."""
    asked = flags.chosen(*shape_options())
    if flags.group_query_attention:
        asked["num_query_groups"] = flags.num_query_groups
    if flags.use_rotary_position_embeddings:
        asked["position_embedding_type"] = "rope"
    return asked


def new_shape(flags: Flags, preset: Preset, **overrides: Any) -> tuple[Shape, int]:
    """Return a new model's shape, and the length of its samples."""
    length = flags.seq_length or min(preset.seq_length, flags.max_position_embeddings or 2**31)
    sizes = {"max_position_embeddings": length} | asked_shape(flags) | overrides
    return preset.shape(**sizes), length


def choose_sharding(flags: Flags) -> str:
    """Return `--sharding`, or else what Megatron's own sharding flags or the optimizer imply."""
    if "sharding" in flags.given:
        return flags.sharding
    if flags.use_megatron_fsdp or flags.use_distributed_optimizer:
        return "full" if flags.use_megatron_fsdp else "optimizer"
    possible = find_optimizer(flags.optimizer).shardings
    return "optimizer" if "optimizer" in possible else possible[0]


def parallel_layout(flags: Flags, ranks: int) -> Layout:
    """Return the layout as far as it depends on neither the model nor the batch."""
    return Layout(
        world_size=ranks,
        micro_batch_size=flags.micro_batch_size or 1,
        global_batch_size=flags.global_batch_size or 0,
        tp=flags.tensor_model_parallel_size,
        cp=flags.context_parallel_size,
        pp=flags.pipeline_model_parallel_size,
        chunks=flags.num_virtual_stages_per_pipeline_rank or 1,
        sharding=choose_sharding(flags),
        sequence_parallel=flags.sequence_parallel,
        even_stages=not flags.chosen(*UNEVEN_STAGE_FLAGS),
    )


def describe_layout(
    flags: Flags, ranks: int, preset: Preset, shape: Shape, stored_rows: int = 0
) -> Layout:
    """Return the layout on `ranks` processes. A micro-batch size that was left open is 1.

    The global batch size is the flag's, or else `stored_rows`, or else the preset's, rounded up.
    """
    layout = parallel_layout(flags, ranks)
    if layers := flags.num_layers_per_virtual_pipeline_stage:
        layout = replace(layout, chunks=max(1, shape.num_layers // layout.pp // layers))
    usual = preset.global_batch_size + -preset.global_batch_size % layout.batch_multiple
    return replace(layout, global_batch_size=flags.global_batch_size or stored_rows or usual)


def usual_prefix_from(flags: Flags, shape: Shape) -> float:
    """Return the share of a new run that has no prefixes, unless `--prefix-from` gives one.

    An encoder learns only from prefixes, so it gets them from the start.
    """
    names_a_prefix = flags.chosen("prefix_length", "causal_fraction")
    is_late = flags.objective == "prefix" and not names_a_prefix and not shape.facts.divides_rows
    return PREFIX_FROM if is_late else 0.0


def describe_run(
    flags: Flags, shape: Shape, seq_length: int, layout: Layout, offered_paths: Collection[str]
) -> Run:
    """Return the run. `offered_paths` are the fast paths that its device takes under `auto`."""
    is_wide = flags.precision == "fp32" or (flags.bf16 and not flags.grad_reduce_in_bf16)
    # Some layers then keep all their activations, so it is priced as no recomputation. Megatron
    # still gets the flag.
    is_partly = flags.recompute_method == "block"
    own_options = find_optimizer(flags.optimizer).default_options()
    return Run(
        shape,
        seq_length,
        layout,
        dtype=flags.precision,
        recompute="none" if is_partly else flags.recompute_granularity or "none",
        kernel=flags.attention_kernel,
        engine=flags.engine,
        objective=flags.values.get("objective", Run.objective),
        optimizer=flags.optimizer,
        optimizer_options={name: flags.values[name] for name in own_options},
        fp32_gradients=is_wide or bool(flags.accumulate_allreduce_grads_in_fp32),
        fast_paths=_fast_paths(flags, shape, offered_paths),
        hidden_dropout=flags.hidden_dropout if "hidden_dropout" in flags.given else 0.0,
        attention_dropout=flags.attention_dropout if "attention_dropout" in flags.given else 0.0,
        vocab_multiple=flags.make_vocab_size_divisible_by,
        draft_anchors=flags.draft_anchors,
        fp8=flags.fp8,
        prefix_from=flags.prefix_from or 0.0,
        lora=Lora(flags.lora_rank, flags.lora_alpha) if flags.lora_rank else None,
    )


def _fast_paths(flags: Flags, shape: Shape, offered: Collection[str]) -> tuple[str, ...]:
    """Return the fast paths that were asked for, without those that have nothing to act on."""
    left_out = {SWITCHES[name] for name in flags.chosen(*SWITCHES)}
    if shape.position_embedding_type != "rope":
        left_out.add("rotary")
    if not ENGINES[flags.engine].has_megatrons_buffers:
        left_out.add("weight-gradients")
    return tuple(name for name in asked_paths(flags.fast_paths, offered) if name not in left_out)

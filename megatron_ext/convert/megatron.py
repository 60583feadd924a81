"""Import and export stock Megatron's `torch_dist` checkpoints, which have the same weights."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing

from megatron_ext.checkpoint.folders import RELEASE, TRACKER, find_checkpoint
from megatron_ext.checkpoint.manifest import open_checkpoint
from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.checkpoint.stock import StockCheckpoint, is_stock
from megatron_ext.checkpoint.stock_shape import HIDDEN_FIELDS, OWN_KEY, flag_name, stock_manifest
from megatron_ext.checkpoint.tensors import read_tensors, write_tensors
from megatron_ext.config.shape import Shape
from megatron_ext.models.build import empty_model
from megatron_ext.models.load import load_tokenizer
from megatron_ext.models.save import describe_weights
from megatron_ext.patches import checkpoint_path
from megatron_ext.tokenizers import Tokenizer, has_tokenizer, read_tokenizer
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import new_folder

CHECKPOINT_VERSION = 3.1  # Megatron reorders the Q, K and V of a checkpoint that has none
# The fields of every shape that have a flag with a value, and those that have a switch.
SIZES = (
    "num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "kv_channels",
    "max_position_embeddings", "position_embedding_type", "normalization", "layernorm_epsilon",
)  # fmt: skip
NO_DRAFTS = {"draft_tokens": 0}
SWITCHES = ("swiglu", "squared_relu", "qk_layernorm", "untie_embeddings_and_output_weights")


def import_megatron(
    source: Path, output: Path, given: dict[str, Any], tokenizer_path: Path | None = None
) -> dict[str, Any]:
    """Copy the weights into a checkpoint of ours. `given` holds fields of `Shape`."""
    folder = find_checkpoint(source)
    if not is_stock(folder):
        raise UsageError(f"{folder} is no checkpoint of stock Megatron. Ours need no import")
    stock = StockCheckpoint(folder)
    tokenizer = _tokenizer(folder, tokenizer_path)
    manifest = stock_manifest(stock, given)
    _refuse_contradictions(folder, manifest.shape, given, tokenizer)
    with new_folder(output) as staging:
        model = empty_model(manifest.shape, "cpu")
        model.objective, model.end_token_id = manifest.objective, manifest.end_token_id
        read_tensors(folder, model_shards(model))
        write_tensors(staging, model_shards(model))
        describe_weights(staging, model, tokenizer)
    assumed = [] if stock.settings else _assumed(manifest.shape, given)
    return _figures(output, manifest.shape, tokenizer is not None) | {"assumed": assumed}


def export_megatron(run: Path, output: Path) -> dict[str, Any]:
    """Write a folder for Megatron's `--pretrained-checkpoint`, with the arguments of its shape."""
    folder, manifest = open_checkpoint(run)
    with new_folder(output) as staging:
        model = empty_model(manifest.shape.without_drafter(), "cpu")
        read_tensors(folder, model_shards(model))
        model.objective, model.end_token_id = manifest.objective, manifest.end_token_id
        if manifest.shape.draft_tokens:
            model.objective = manifest.objective.from_record(model.objective.record() | NO_DRAFTS)
            print("warning: stock Megatron cannot draft, so that is left out", file=sys.stderr)
        state = _common_state(model)
        state["model"] = model.sharded_state_dict(
            metadata={"dp_cp_group": model.pg_collection.dp_cp}
        )
        (staging / RELEASE).mkdir()
        checkpoint_path.apply()
        dist_checkpointing.save(state, str(staging / RELEASE))
        (staging / TRACKER).write_text(RELEASE)
        if has_tokenizer(folder):
            load_tokenizer(folder).save(staging / RELEASE)
    figures = _figures(output, model.shape, has_tokenizer(folder))
    return figures | {"megatron_flags": megatron_flags(model.shape)}


def megatron_flags(shape: Shape) -> list[str]:
    """Return the flags under which stock Megatron builds a model of this shape."""
    flags, sizes, switches, fields = [], list(SIZES), list(SWITCHES), shape.as_fields()
    if shape.position_embedding_type == "rope":
        sizes += ["rotary_base", "rotary_percent", "rotary_seq_len_interpolation_factor"]
        switches += ["rotary_interleaved", "use_rope_scaling"]
        if shape.use_rope_scaling:
            sizes.append("rope_scaling_factor")
    if shape.num_query_groups != shape.num_attention_heads:
        flags.append("--group-query-attention")
        sizes.append("num_query_groups")
    for name in sizes:
        if fields[name] is not None:
            flags += [flag_name(name), str(fields[name])]
    flags += [flag_name(name) for name in switches if fields[name]]
    if not shape.add_bias_linear:
        flags.append("--disable-bias-linear")
        if shape.add_qkv_bias:
            flags.append("--add-qkv-bias")
    if not (shape.openai_gelu or shape.swiglu):
        flags.append("--no-bias-gelu-fusion")
    return flags


def _common_state(model: Any) -> dict[str, Any]:
    """Return Megatron's arguments for the model, and what only an import reads."""
    shape, objective = model.shape, model.objective
    if shape.architecture != "decoder":
        raise UsageError(f"Megatron's GPTModel is a decoder, not an {shape.architecture}")
    if shape.openai_gelu and not shape.add_bias_linear:
        raise UsageError("Megatron cannot express openai_gelu without biases: it fuses the two")
    args = Namespace(
        **shape.fields_in_use(),
        group_query_attention=shape.num_query_groups != shape.num_attention_heads,
        bias_gelu_fusion=shape.openai_gelu,
        padded_vocab_size=model.vocab_size,
        make_vocab_size_divisible_by=128,
        tensor_model_parallel_size=1,
        pipeline_model_parallel_size=1,
    )
    own = {"objective": {"name": objective.name} | objective.record()}
    own["end_token_id"] = model.end_token_id
    return {"args": args, "checkpoint_version": CHECKPOINT_VERSION, "iteration": 0, OWN_KEY: own}


def _tokenizer(folder: Path, given: Path | None) -> Tokenizer | None:
    """Read the tokenizer that is named, or else the one that was saved with the checkpoint."""
    path = given or next(filter(has_tokenizer, (folder, folder / "tokenizer")), None)
    return read_tokenizer(path) if path else None


def _refuse_contradictions(
    folder: Path, shape: Shape, given: dict[str, Any], tokenizer: Tokenizer | None
) -> None:
    fields = shape.as_fields()
    if wrong := [name for name in given if given[name] != fields[name]]:
        stored = ", ".join(f"{flag_name(name)} is {fields[name]}" for name in wrong)
        raise UsageError(f"{folder} says that {stored}: drop the flag")
    if tokenizer and tokenizer.vocab_size > shape.vocab_size:
        raise UsageError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and the model in {folder} only "
            f"{shape.vocab_size}: check --tokenizer and --vocab-size"
        )


def _assumed(shape: Shape, given: dict[str, Any]) -> list[str]:
    """List the defaults that stand in for arguments which were neither stored nor given."""
    names = list(HIDDEN_FIELDS[3:])
    if shape.position_embedding_type != "rope":
        names = [name for name in names if "rotary" not in name and "rope" not in name]
    return [f"{name}={getattr(shape, name)}" for name in names if name not in given]


def _figures(output: Path, shape: Shape, with_tokenizer: bool) -> dict[str, Any]:
    return {
        "output": str(output),
        "parameters": shape.parameter_count(),
        "vocab_size": shape.vocab_size,
        "tokenizer": with_tokenizer,
    }

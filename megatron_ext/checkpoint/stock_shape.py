"""Work out a manifest for a stock checkpoint from its tensors, its settings and given flags."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.stock import EMBEDDING, LAYERS, StockCheckpoint
from megatron_ext.checkpoint.stock_settings import foreign_settings
from megatron_ext.config.shape import Shape
from megatron_ext.objectives.base import find_objective
from megatron_ext.util.errors import UsageError

# Under this key of its common state, an export stores what Megatron has no name for.
OWN_KEY = "megatron_ext"
POSITIONS = "embedding.position_embeddings.weight"
KNOWN_TENSOR = re.compile(
    r"""(embedding\.(word|position)_embeddings|output_layer)\.weight
    | decoder\.(final_layernorm\.
        | layers\.(self_attention\.(linear_qkv\.(layer_norm_)? | linear_proj\. | [qk]_layernorm\.)
            | mlp\.(linear_fc1\.(layer_norm_)? | linear_fc2\.))
    )(weight|bias)""",
    re.VERBOSE,
)
# These fields of `Shape` cannot be read from the size of any tensor.
HIDDEN_FIELDS = (
    "num_attention_heads",
    "max_position_embeddings",
    "position_embedding_type",
    "rotary_base",
    "rotary_percent",
    "rotary_interleaved",
    "rotary_seq_len_interpolation_factor",
    "use_rope_scaling",
    "rope_scaling_factor",
    "layernorm_epsilon",
    "squared_relu",
    "openai_gelu",
)


def flag_name(field: str) -> str:
    return "--" + field.replace("layernorm_", "norm_").replace("_", "-")


def stock_manifest(stock: StockCheckpoint, given: Mapping[str, Any]) -> Manifest:
    """Describe the checkpoint. `given` holds fields of `Shape`, for what it does not store."""
    _refuse_foreign(stock)
    try:
        shape = _shape(stock, given)
    except KeyError as error:
        raise UsageError(f"{stock.folder} lacks the tensor {error.args[0]}") from None
    own = stock.common.get(OWN_KEY, {})
    record = own.get("objective", {"name": "prefix", "prefix_length": "none"})  # GPT is causal
    objective = find_objective(record["name"]).from_record(record)
    end = own.get("end_token_id", stock.settings.get("null_tokenizer_eod_id"))
    return Manifest(shape, objective, end if end in range(shape.vocab_size) else None)


def _refuse_foreign(stock: StockCheckpoint) -> None:
    foreign = foreign_settings(stock.settings)
    unknown = sorted(key for key in stock.sizes if not KNOWN_TENSOR.fullmatch(key))
    if any(".experts." in key for key in unknown):
        foreign.insert(0, "a mixture of experts (MoE)")
    elif unknown:
        foreign.append(f"the tensors {', '.join(unknown[:3])}")
    if foreign:
        raise UsageError(
            f"{stock.folder} has what this model cannot compute: {', '.join(foreign)}. "
            "Only a dense GPTModel with ordinary attention can be read"
        )


def _shape(stock: StockCheckpoint, given: Mapping[str, Any]) -> Shape:
    known = {**given, **{k: v for k, v in stock.settings.items() if v is not None}}
    fields = {name: known[name] for name in HIDDEN_FIELDS if name in known}
    fields |= _visible_fields(stock)
    _require_known(stock, fields)
    if stock.settings and (fields["swiglu"] or fields.get("squared_relu")):
        fields["openai_gelu"] = False  # GELU's fusion is switched on whatever the activation is
    fields |= _head_sizes(stock, fields["num_attention_heads"])
    return Shape(**fields, vocab_size=_vocab_size(stock, given.get("vocab_size")))


def _visible_fields(stock: StockCheckpoint) -> dict[str, Any]:
    """Read the fields of `Shape` that the tensors' names and sizes show."""
    sizes = stock.sizes
    hidden, ffn = sizes[f"{LAYERS}mlp.linear_fc2.weight"]
    fields = {
        "num_layers": stock.num_layers,
        "hidden_size": hidden,
        "ffn_hidden_size": ffn,
        "swiglu": sizes[f"{LAYERS}mlp.linear_fc1.weight"][0] == 2 * ffn,
        "normalization": "LayerNorm" if "decoder.final_layernorm.bias" in sizes else "RMSNorm",
        "add_bias_linear": f"{LAYERS}mlp.linear_fc2.bias" in sizes,
        "add_qkv_bias": f"{LAYERS}self_attention.linear_qkv.bias" in sizes,
        "qk_layernorm": f"{LAYERS}self_attention.q_layernorm.weight" in sizes,
        "untie_embeddings_and_output_weights": "output_layer.weight" in sizes,
    }
    if POSITIONS in sizes:
        fields["position_embedding_type"] = "learned_absolute"
        fields["max_position_embeddings"] = sizes[POSITIONS][0]
    return fields


def _require_known(stock: StockCheckpoint, fields: dict[str, Any]) -> None:
    needed = ("num_attention_heads", "position_embedding_type", "max_position_embeddings")
    if missing := [flag_name(name) for name in needed if name not in fields]:
        others = [flag_name(name) for name in HIDDEN_FIELDS if name not in needed]
        raise UsageError(
            f"{stock.folder} stores no arguments, and its tensors do not show "
            f"{', '.join(missing)}: give {'them' if missing[1:] else 'it'} as the model was "
            f"trained. So too these, unless they had Megatron's default: {', '.join(others)}"
        )


def _head_sizes(stock: StockCheckpoint, heads: int) -> dict[str, int]:
    """Work out a head's width and the query groups from the attention's two matrices."""
    queries = stock.sizes[f"{LAYERS}self_attention.linear_proj.weight"][1]
    keys = (stock.sizes[f"{LAYERS}self_attention.linear_qkv.weight"][0] - queries) // 2
    if heads < 1 or queries % heads or keys % (queries // heads):
        raise UsageError(
            f"--num-attention-heads {heads} does not fit {stock.folder}, whose queries have "
            f"{queries} channels and whose keys have {keys}"
        )
    return {"kv_channels": queries // heads, "num_query_groups": keys * heads // queries}


def _vocab_size(stock: StockCheckpoint, given: int | None) -> int:
    """Return the vocabulary size without padding.

    Where only a tokenizer knew that size, every row of the embedding counts as a token.
    """
    rows, settings = stock.sizes[EMBEDDING][0], stock.settings
    if given and given > rows:
        raise UsageError(f"{stock.folder} has embeddings for {rows} tokens, too few for {given}")
    is_stored = settings.get("tokenizer_type") in (None, "NullTokenizer")
    return given or min(rows, (is_stored and settings.get("vocab_size")) or rows)

"""Import a transformers model as a checkpoint, a layer at a time."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.checkpoint.manifest import Manifest, write_manifest
from megatron_ext.checkpoint.origin import (
    GENERATION_FILE,
    TOKEN_KEYS,
    Origin,
    end_tokens,
    write_origin,
)
from megatron_ext.config.shape import Shape
from megatron_ext.convert.base import Converter, families, require_full_attention
from megatron_ext.convert.check import (
    our_logits,
    require_one_embedding,
    require_same_logits,
    their_logits,
)
from megatron_ext.convert.generation import read_drafter, with_stored_drafter
from megatron_ext.convert.layers import OneLayerModel, write_in_parts
from megatron_ext.convert.model_card import OBJECTIVE_KEY, read_license
from megatron_ext.convert.weight_files import WeightFiles, find_file
from megatron_ext.objectives.base import find_objective
from megatron_ext.tokenizers import Tokenizer, has_tokenizer, read_tokenizer
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require
from megatron_ext.util.files import new_folder

# Constants that older releases of transformers saved beside the weights, and an unused bias.
BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$|EncDecAttention\.relative_")


@torch.no_grad()
def import_model(source: str, output: Path) -> dict[str, Any]:
    """Convert a folder or a model on the Hub. Only safetensors are read, never a pickle."""
    with new_folder(output) as staging:
        with _reading(source):
            config, files, converter = _open(source)
            origin = _origin(source, config)
            shape = with_stored_drafter(converter.shape, source, config.to_dict())
            wanted = their_logits(config, files, converter)
        tokenizer = _tokenizer(source)
        write_in_parts(
            staging, chain(_shards(converter, files), _drafter(source, shape, converter))
        )
        difference = require_same_logits(our_logits(staging, converter.shape), wanted)
        if tokenizer:
            tokenizer.save(staging)
        write_origin(staging, origin)
        write_manifest(staging, _manifest(config.to_dict(), shape, converter, tokenizer))
    return {
        "output": str(output),
        "family": converter.name,
        "parameters": shape.parameter_count(),
        "draft_tokens": shape.draft_tokens,
        "tokenizer": tokenizer is not None,
        "largest_logit_difference": difference,
        "unused_weights": sorted(name for name in files.unread if not BUFFERS.search(name)),
    }


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers, the Hub and safetensors each have their own
        reason = " ".join(line.strip() for line in str(error).strip().splitlines()[:2])
        raise UsageError(f"cannot import {source}: {reason}") from None


def _open(source: str) -> tuple[Any, WeightFiles, Converter]:
    transformers = require("transformers", "hf")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if not (family := families().get(config.model_type)):
        raise UsageError(f"it is a {config.model_type} model, not one of {', '.join(families())}")
    if getattr(config, "quantization_config", None):
        raise UsageError("it has a quantization_config: import the unquantized model")
    if getattr(config, "rope_parameters", None):
        config.standardize_rope_params()  # some keys beside them override theirs
    converter = family(family.to_shape(config.to_dict()))  # refuses before any download
    require_full_attention(config.to_dict(), converter.shape.max_position_embeddings)
    if find_file(source, "adapter_config.json"):
        raise UsageError("it has a PEFT adapter: save the model after its merge_and_unload()")
    files = WeightFiles(source, converter.base_module)
    require_one_embedding(files)
    if config.tie_word_embeddings and _has_own_head(files, converter):
        config.tie_word_embeddings = False  # as transformers does when it loads such files
        converter = family(family.to_shape(config.to_dict()))
    return config, files, converter


def _has_own_head(files: WeightFiles, converter: Converter) -> bool:
    embedding, head = (
        f"{converter.weights[key].modules[0]}.weight"
        for key in ("embedding.word_embeddings.", "output_layer.")
    )
    if not files.stored_name(head):
        return False
    if not files.stored_name(embedding):  # the tied pair was stored under the head's name
        files.aliases[embedding] = head
    return not torch.equal(files.read(embedding), files.read(head))


def _origin(source: str, config: Any) -> Origin:
    token_ids = {key: getattr(config, key, None) for key in TOKEN_KEYS}
    path, card = find_file(source, GENERATION_FILE), find_file(source, "README.md")
    try:
        generation = dict(json.loads(path.read_bytes())) if path else _older_generation(source)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{GENERATION_FILE} is damaged: {error}") from None
    name = Path(source).resolve().name if Path(source).is_dir() else source
    license_name = read_license(card) if card else None
    return Origin(config.model_type, token_ids, generation, name, license_name)


def _older_generation(source: str) -> dict[str, Any] | None:
    """Read the generation settings of a model that still has them in config.json."""
    read = require("transformers", "hf").GenerationConfig
    usual = read._get_default_generation_params()
    stored = json.loads(Path(find_file(source, "config.json") or "").read_bytes())
    own = {
        k: stored[k] for k in usual if stored.get(k) not in (None, usual[k]) and k != "use_cache"
    }
    return own | {key: stored.get(key) for key in TOKEN_KEYS} if own else None


def _shards(converter: Converter, files: WeightFiles) -> Iterator[list[ShardedTensor]]:
    """Fill and yield what lies outside the layers, then each layer in the same memory."""
    model = OneLayerModel(converter.shape)
    for shards in ([shard] for shard in model.outer):
        converter.import_weights(shards, files.read)
        yield shards
    for shards in starmap(model.shards, model.layers):
        converter.import_weights(shards, files.read)
        yield shards


def _drafter(source: str, shape: Shape, converter: Converter) -> Iterator[list[ShardedTensor]]:
    with _reading(source):
        yield from read_drafter(source, shape, converter)


def _manifest(
    config: dict[str, Any], shape: Shape, converter: Converter, tokenizer: Tokenizer | None
) -> Manifest:
    candidates = [tokenizer.eod_id] if tokenizer else end_tokens(config)
    end_token_id = next((each for each in candidates if 0 <= each < shape.vocab_size), None)
    if OBJECTIVE_KEY in config:
        record = config[OBJECTIVE_KEY]  # the first release's exports give it no name
        record = record | {"draft_tokens": shape.draft_tokens}
        objective = find_objective(record.get("name", "prefix")).from_record(record)
    else:
        objective = converter.pretraining_objective(tokenizer)
    return Manifest(shape, objective, end_token_id)


def _tokenizer(source: str) -> Tokenizer | None:
    folder = Path(source)
    if folder.is_dir() and not has_tokenizer(folder) and not (folder / "vocab.json").exists():
        return None
    return read_tokenizer(folder)

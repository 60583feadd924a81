"""Export a checkpoint of any layout to transformers' format, a layer at a time."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megatron_ext.checkpoint.manifest import Manifest, open_checkpoint
from megatron_ext.checkpoint.origin import (
    GENERATION_FILE,
    TOKEN_KEYS,
    Origin,
    find_origin,
    with_end_token,
)
from megatron_ext.convert.base import Converter, converter_for
from megatron_ext.convert.check import our_logits, require_same_logits, their_logits
from megatron_ext.convert.generation import SETTINGS_KEY, generation_settings, write_generate
from megatron_ext.convert.layers import LayerReader
from megatron_ext.convert.model_card import OBJECTIVE_KEY, model_card
from megatron_ext.convert.rotary import older_rope_keys
from megatron_ext.convert.rounding import share_rounded_away
from megatron_ext.convert.weight_files import WeightFiles, write_weight_files
from megatron_ext.tokenizers import export_tokenizer, has_tokenizer, read_tokenizer
from megatron_ext.util.extras import require
from megatron_ext.util.files import new_folder

FILE_BYTES = 10**8  # a file waits in memory until it has this much
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@torch.no_grad()
def export_model(run: Path, output: Path, dtype: str = "fp32") -> dict[str, Any]:
    """Write weights, configuration, tokenizer and model card, and return the figures to report."""
    folder, manifest = open_checkpoint(run)
    found = find_origin(folder, manifest, lambda text: print(f"warning: {text}", file=sys.stderr))
    origin = found or Origin(None, dict.fromkeys(TOKEN_KEYS[:2], manifest.end_token_id), None)
    converter = converter_for(manifest.shape, origin.family)
    tokenizer = read_tokenizer(folder) if has_tokenizer(folder) else None
    generation = generation_settings(manifest, tokenizer, is_imported=bool(found))
    padding_side = "right" if manifest.shape.facts.divides_rows else "left"
    with new_folder(output) as staging:
        _write_configs(staging, converter, manifest, origin, generation, DTYPES[dtype])
        write_weight_files(staging, _tensors(folder, converter, DTYPES[dtype]), FILE_BYTES)
        differences = _check(folder, staging, converter, DTYPES[dtype])
        if tokenizer:
            pad_token_id = export_tokenizer(tokenizer, staging, padding_side).pad_token_id
            generating = json.loads((staging / GENERATION_FILE).read_text())
            if generating.get("pad_token_id") is None:
                _write_json(staging / GENERATION_FILE, generating | {"pad_token_id": pad_token_id})
        if generation:
            write_generate(staging, folder, manifest.shape, converter, DTYPES[dtype])
        (staging / "README.md").write_text(model_card(manifest, converter, generation, origin))
    if dtype != "fp32":
        lost = share_rounded_away(folder, manifest, converter.shape, DTYPES[dtype])
        differences |= {} if lost is None else {"update_rounded_away": lost}
    return {
        "output": str(output),
        "family": converter.name,
        "dtype": dtype,
        "parameters": converter.shape.parameter_count(),
        "tokenizer": tokenizer is not None,
        "custom_generate": generation is not None,
        "draft_tokens": manifest.shape.draft_tokens,
        **differences,
    }


def _write_configs(
    folder: Path,
    converter: Converter,
    manifest: Manifest,
    origin: Origin,
    generation: dict[str, Any] | None,
    dtype: torch.dtype,
) -> None:
    transformers, objective = require("transformers", "hf"), manifest.objective
    arguments = dict.fromkeys(TOKEN_KEYS) | converter.to_config()
    config = transformers.AutoConfig.for_model(
        converter.name,
        **arguments | with_end_token(origin.token_ids, manifest.end_token_id),
        **{OBJECTIVE_KEY: {"name": objective.name} | objective.record()},
        **({SETTINGS_KEY: generation} if generation else {}),
        dtype=dtype,
    )
    kind = "SEQ_TO_SEQ_CAUSAL" if config.is_encoder_decoder else "CAUSAL"
    model_class = getattr(transformers, f"MODEL_FOR_{kind}_LM_MAPPING")[type(config)]
    config.architectures = [model_class.__name__]
    settings = json.loads(config.to_json_string())
    # T5's configuration forgets it, and transformers 4 would then drop a head of its own.
    settings |= {key: arguments[key] for key in arguments.keys() & {"tie_word_embeddings"}}
    files = {"config.json": settings | older_rope_keys(settings)}
    generating = origin.generation_config
    if generating is None:  # greedy, as `sagpt generate` is: a pipeline would otherwise sample
        keys = (*TOKEN_KEYS, "decoder_start_token_id")
        generating = {key: settings[key] for key in keys if settings.get(key) is not None}
        generating["do_sample"] = False
    files[GENERATION_FILE] = with_end_token(generating, manifest.end_token_id)
    for name, content in files.items():
        _write_json(folder / name, content)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _tensors(folder: Path, converter: Converter, dtype: torch.dtype) -> Iterator[dict]:
    """Yield the tensors under the family's names: those outside the layers, then each layer's."""
    reader = LayerReader(folder, converter.shape, dtype)
    yield {name: each.to(dtype) for name, each in converter.export_weights(reader.outer).items()}
    for layer in reader.layers:
        yield {  # copies, since the next layer overwrites this one
            name: each.to(dtype, copy=True)
            for name, each in converter.export_weights(reader.read(*layer)).items()
        }


def _check(
    checkpoint: Path, written: Path, converter: Converter, dtype: torch.dtype
) -> dict[str, float]:
    """Compare the logits with those of the rounded checkpoint, and then of the unrounded one."""
    ours = our_logits(checkpoint, converter.shape, dtype)
    config = require("transformers", "hf").AutoConfig.from_pretrained(written)
    files = WeightFiles(str(written), converter.base_module)
    config.tie_word_embeddings &= not files.stored_name("lm_head.weight")  # as it loads such files
    theirs = their_logits(config, files, converter)
    differences = {"largest_logit_difference": require_same_logits(ours, theirs)}
    if dtype != torch.float32:
        errors = (our_logits(checkpoint, converter.shape) - theirs).abs()
        differences["largest_unrounded_logit_difference"] = float(errors.max())
    return differences

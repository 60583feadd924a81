"""Import a transformers model as a checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from megatron_ext.checkpoint.manifest import Manifest, write_manifest
from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.checkpoint.tensors import write_tensors
from megatron_ext.convert.base import families
from megatron_ext.convert.check import require_same_logits
from megatron_ext.convert.model_card import OBJECTIVE_KEY
from megatron_ext.models.build import empty_model
from megatron_ext.objectives.base import find_objective
from megatron_ext.tokenizers import Tokenizer, has_tokenizer, read_tokenizer
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require
from megatron_ext.util.files import new_folder


@torch.no_grad()
def import_model(source: str, output: Path) -> dict[str, Any]:
    """Convert a folder or a model on the Hub. Only safetensors are read, never a pickle."""
    with new_folder(output) as draft:
        theirs = _open(source)
        config, family = theirs.config.to_dict(), families()[theirs.config.model_type]
        shape = family.to_shape(config)
        ours = empty_model(shape, "cpu").eval()
        family(shape).import_weights(model_shards(ours), theirs.get_parameter)
        difference = require_same_logits(ours, theirs)
        write_tensors(draft, model_shards(ours))
        end_token_id = config.get("eos_token_id")
        if tokenizer := _tokenizer(source):
            tokenizer.save(draft)
            end_token_id = tokenizer.eod_id
        if not (isinstance(end_token_id, int) and end_token_id < shape.vocab_size):
            end_token_id = None
        # Other people's models are causal, and the first release's exports name no objective.
        record = config.get(OBJECTIVE_KEY, {"prefix_length": "none"})
        objective = find_objective(record.get("name", "prefix")).from_record(record)
        write_manifest(draft, Manifest(shape, objective, end_token_id))
    return {
        "output": str(output),
        "parameters": shape.parameter_count(),
        "tokenizer": tokenizer is not None,
        "largest_logit_difference": difference,
    }


def _open(source: str) -> Any:
    transformers = require("transformers", "hf")
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.model_type not in families():
            raise UsageError(f"it is a {config.model_type} model, not {' or '.join(families())}")
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            source, use_safetensors=True, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:  # transformers, the Hub and safetensors each have their own
        raise UsageError(f"cannot import {source}: {str(error).strip().splitlines()[0]}") from None
    if missing := sorted(loading["missing_keys"]):
        raise UsageError(f"cannot import {source}: it lacks the weights {', '.join(missing[:3])}")
    return model.eval()


def _tokenizer(source: str) -> Tokenizer | None:
    folder = Path(source)
    if folder.is_dir() and not has_tokenizer(folder) and not (folder / "vocab.json").exists():
        return None
    return read_tokenizer(folder)

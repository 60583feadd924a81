"""Opening a run folder or an imported model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from megatron_ext.checkpoint.folders import MANIFEST, find_checkpoint
from megatron_ext.checkpoint.manifest import open_checkpoint
from megatron_ext.checkpoint.origin import find_origin
from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.checkpoint.tensors import read_tensors
from megatron_ext.config.layout import Layout
from megatron_ext.models.build import Device, empty_model, known_shape_options
from megatron_ext.tokenizers import Tokenizer, has_tokenizer, read_tokenizer
from megatron_ext.util.errors import UsageError


def load_model(path: str | Path, *, device: Device = None, **options: Any) -> Any:
    """Load the latest weights under `path`, whatever layout wrote them, in evaluation mode.

    `options` say how to run the model, such as `bf16`, `attention_kernel` or
    `tensor_model_parallel_size`. `model.objective` holds what it was trained with.
    """
    if fixed := sorted(options.keys() & {*known_shape_options(), "seq_length", "seed"}):
        raise UsageError(f"the checkpoint decides {', '.join(fixed)}")
    folder, manifest = open_checkpoint(path)
    tp, pp = (options.get(f"{kind}_model_parallel_size", 1) for kind in ("tensor", "pipeline"))
    if min(tp, pp) < 1:
        raise UsageError(f"TP and PP must be at least 1, not {tp} and {pp}")
    if problems := Layout(tp * pp, 1, 1, tp, pp).problems(manifest.shape, seq_length=1):
        raise UsageError("\n".join(problems))
    model = empty_model(manifest.shape, device, **options)
    read_tensors(folder, model_shards(model))
    model.objective, model.end_token_id = manifest.objective, manifest.end_token_id
    model.origin = find_origin(folder, manifest)
    return model.eval()


def load_tokenizer(path: str | Path) -> Tokenizer:
    """Load the tokenizer of a run, an imported model or a prepared corpus."""
    folder = Path(path) if has_tokenizer(Path(path)) else find_checkpoint(path)
    if (folder / MANIFEST).exists():
        open_checkpoint(folder)  # checks the tokenizer's files
    if not has_tokenizer(folder):
        raise UsageError(f"{folder} was trained on token ids alone, so it has no tokenizer")
    return read_tokenizer(folder)

"""Export a checkpoint of any layout to transformers' format, a layer at a time."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.checkpoint.manifest import open_checkpoint
from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.checkpoint.tensors import read_tensors
from megatron_ext.config.shape import Shape
from megatron_ext.convert.base import Converter, converter_for
from megatron_ext.convert.check import require_same_logits
from megatron_ext.convert.model_card import OBJECTIVE_KEY, model_card
from megatron_ext.models.build import empty_model
from megatron_ext.tokenizers import export_tokenizer, has_tokenizer, read_tokenizer
from megatron_ext.util.extras import require
from megatron_ext.util.files import new_folder

FILE_BYTES = 2 * 10**9  # a file is closed once it has this much


@torch.no_grad()
def export_model(run: Path, output: Path) -> dict[str, Any]:
    """Write weights, configuration, tokenizer and model card, and return the figures to report."""
    folder, manifest = open_checkpoint(run)
    converter, objective = converter_for(manifest.shape), manifest.objective
    transformers = require("transformers", "hf")
    config = transformers.AutoConfig.for_model(
        converter.name,
        **converter.to_config(),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), manifest.end_token_id),
        **{OBJECTIVE_KEY: {"name": objective.name} | objective.record()},
    )
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    with new_folder(output) as draft:
        config.save_pretrained(draft)
        reader = LayerReader(folder, manifest.shape)
        files = _write_weights(reader, converter, draft)
        difference = _check(reader, converter, draft, files)
        if has_tokenizer(folder):
            export_tokenizer(read_tokenizer(folder), draft)
        (draft / "README.md").write_text(model_card(manifest, converter.name))
    return {
        "output": str(output),
        "parameters": manifest.shape.parameter_count(),
        "tokenizer": has_tokenizer(folder),
        "largest_logit_difference": difference,
    }


class LayerReader:
    """A model of one layer, into which any of the checkpoint's layers can be read."""

    def __init__(self, folder: Path, shape: Shape) -> None:
        self.folder, self.num_layers = folder, shape.num_layers
        self.model = empty_model(replace(shape, num_layers=1), "cpu").eval()
        self.outer = [shard for shard in model_shards(self.model) if not shard.prepend_axis_num]
        read_tensors(folder, self.outer)

    def read(self, layer: int) -> list[ShardedTensor]:
        shards = [
            replace(
                shard,
                global_shape=(self.num_layers, *shard.global_shape[1:]),
                global_offset=(layer, *shard.global_offset[1:]),
            )
            for shard in model_shards(self.model)
            if shard.prepend_axis_num
        ]
        read_tensors(self.folder, shards)
        return shards


def _write_weights(reader: LayerReader, converter: Converter, folder: Path) -> dict[str, str]:
    """Write the safetensors files, and return the file of each tensor."""
    safetensors = require("safetensors.torch", "hf")
    files: dict[str, str] = {}
    pending = converter.export_weights(reader.outer)
    for number in range(1, reader.num_layers + 1):
        pending |= converter.export_weights(reader.read(number - 1))
        is_last = number == reader.num_layers
        if is_last or sum(tensor.nbytes for tensor in pending.values()) >= FILE_BYTES:
            stem = "model" if is_last and not files else f"model-{number:05d}"
            safetensors.save_file(pending, folder / f"{stem}.safetensors", {"format": "pt"})
            files |= dict.fromkeys(pending, f"{stem}.safetensors")
            pending.clear()
    if "model.safetensors" not in files.values():
        size = 4 * converter.shape.parameter_count()
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return files


def _check(reader: LayerReader, converter: Converter, folder: Path, files: dict[str, str]) -> float:
    """Compare the checkpoint's logits with the written files', holding one layer of each."""
    transformers, safetensors = require("transformers", "hf"), require("safetensors", "hf")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.num_hidden_layers = 1
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    layer = theirs.get_submodule(converter.layers)[0]

    def fill(module: torch.nn.Module, prefix: str) -> None:
        for name, parameter in module.named_parameters(prefix):
            with safetensors.safe_open(folder / files[name], "pt") as file:
                parameter.copy_(file.get_tensor(name))

    fill(theirs, "")
    _run_as_stack(layer, reader.num_layers, lambda n: fill(layer, f"{converter.layers}.{n}"))
    _run_as_stack(reader.model.decoder.layers[0], reader.num_layers, reader.read)
    return require_same_logits(reader.model, theirs)


def _run_as_stack(layer: Any, count: int, load: Callable[[int], object]) -> None:
    """Make one layer stand for `count`: its forward pass loads and runs each of them in turn."""
    forward = layer.forward

    def run_all(hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        for number in range(count):
            load(number)
            output = forward(hidden_states, *args, **kwargs)
            hidden_states = output[0] if isinstance(output, tuple) else output
        return output

    layer.forward = run_all

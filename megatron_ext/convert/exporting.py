"""From a checkpoint of any layout to transformers' GPT-2, a layer at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.checkpoint.manifest import open_checkpoint
from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.checkpoint.tensors import read_tensors
from megatron_ext.config.shape import Shape
from megatron_ext.convert import gpt2
from megatron_ext.convert.model_card import model_card
from megatron_ext.models.build import empty_model
from megatron_ext.tokenizers import has_tokenizer, read_tokenizer
from megatron_ext.tokenizers import hugging_face as hugging_face_tokenizer
from megatron_ext.util.extras import require
from megatron_ext.util.files import new_folder

FILE_BYTES = 2 * 10**9  # a file is closed once it has this much


@torch.no_grad()
def export_model(run: Path, output: Path) -> dict[str, Any]:
    folder, manifest = open_checkpoint(run)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), manifest.end_token_id)
    config = require("transformers", "hf").GPT2Config(
        **gpt2.gpt2_config(manifest.shape),
        **ends,
        **{gpt2.OBJECTIVE_KEY: asdict(manifest.objective)},
        architectures=["GPT2LMHeadModel"],
    )
    with new_folder(output) as draft:
        config.save_pretrained(draft)
        window = Window(folder, manifest.shape)
        files = _write_weights(window, draft)
        difference = _check(window, draft, files)
        if has_tokenizer(folder):
            tokenizer = read_tokenizer(folder)
            tokenizer.save(draft)
            if tokenizer.trained_here:
                hugging_face_tokenizer.convert(tokenizer).save(draft)
        (draft / "README.md").write_text(model_card(manifest))
    return {
        "output": str(output),
        "parameters": manifest.shape.parameter_count(),
        "tokenizer": has_tokenizer(folder),
        "largest_logit_difference": difference,
    }


class Window:
    """A model of one layer, into which each of the checkpoint's layers is read in turn."""

    def __init__(self, folder: Path, shape: Shape) -> None:
        self.folder, self.shape = folder, shape
        self.model = empty_model(replace(shape, num_layers=1), "cpu").eval()
        self.outer = [piece for piece in model_shards(self.model) if not piece.prepend_axis_num]
        read_tensors(folder, self.outer)

    def layers(self) -> Iterator[list[ShardedTensor]]:
        for layer in range(self.shape.num_layers):
            pieces = [
                replace(
                    piece,
                    global_shape=(self.shape.num_layers, *piece.global_shape[1:]),
                    global_offset=(layer, *piece.global_offset[1:]),
                )
                for piece in model_shards(self.model)
                if piece.prepend_axis_num
            ]
            read_tensors(self.folder, pieces)
            yield pieces


def _write_weights(window: Window, folder: Path) -> dict[str, str]:
    """Returns the file of each tensor."""
    safetensors = require("safetensors.torch", "hf")
    files: dict[str, str] = {}
    pending: dict[str, torch.Tensor] = {}
    for number, pieces in enumerate(window.layers(), start=1):
        for piece in pieces + window.outer * (number == 1):
            name = gpt2.name_of(piece)
            pending[name] = gpt2.to_gpt2(name, piece.data, window.shape).clone()
        is_last = number == window.shape.num_layers
        if is_last or sum(tensor.nbytes for tensor in pending.values()) >= FILE_BYTES:
            file = (
                "model.safetensors" if is_last and not files else f"model-{number:05d}.safetensors"
            )
            safetensors.save_file(pending, folder / file, metadata={"format": "pt"})
            files |= dict.fromkeys(pending, file)
            pending.clear()
    if "model.safetensors" not in files.values():
        index = {
            "metadata": {"total_size": 4 * window.shape.parameter_count()},
            "weight_map": files,
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return files


def _check(window: Window, folder: Path, files: dict[str, str]) -> float:
    """The checkpoint in Megatron's layers against the written files in transformers' layers."""
    transformers, safetensors = require("transformers", "hf"), require("safetensors", "hf")
    config = transformers.GPT2Config.from_pretrained(folder, n_layer=1)
    ours, theirs = window.model, transformers.GPT2LMHeadModel(config).eval()
    body = theirs.transformer

    def fill(module: torch.nn.Module, prefix: str) -> None:
        for name, parameter in module.named_parameters(prefix):
            with safetensors.safe_open(folder / files[name], "pt") as file:
                parameter.copy_(file.get_tensor(name))

    fill(theirs, "")
    batch, mask = gpt2.probe(window.shape)
    our_hidden = ours.embedding(batch.tokens, batch.position_ids)
    their_hidden = body.wte(batch.tokens) + body.wpe(batch.position_ids)
    for layer, _ in enumerate(window.layers()):
        fill(body.h[0], f"transformer.h.{layer}")
        our_hidden, _ = ours.decoder.layers[0](our_hidden, attention_mask=batch.spans)
        their_hidden = body.h[0](their_hidden, attention_mask=mask)
    table = ours.shared_embedding_or_output_weight() if config.tie_word_embeddings else None
    logits, _ = ours.output_layer(ours.decoder.final_layernorm(our_hidden), table)
    return gpt2.require_same_logits(
        logits.transpose(0, 1)[..., : config.vocab_size], theirs.lm_head(body.ln_f(their_hidden))
    )

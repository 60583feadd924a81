"""Checking a conversion by its logits. Each side reads its own files, a layer at a time."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import tqdm

from megatron_ext.config.shape import Shape
from megatron_ext.convert.base import Converter
from megatron_ext.convert.layers import LayerReader
from megatron_ext.convert.weight_files import WeightFiles
from megatron_ext.masks import Batch, additive_mask, build_batch
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

PROBE_TOKENS, PROBE_POSITIONS = 32, 512


def our_logits(folder: Path, shape: Shape, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Compute a checkpoint's logits for the probe, with its weights rounded to `dtype`."""
    model, batch = layer_by_layer(folder, shape, dtype), _probe(shape)
    return model(batch.tokens, batch.position_ids, batch.spans)[..., : shape.vocab_size]


def layer_by_layer(folder: Path, shape: Shape, dtype: torch.dtype = torch.float32) -> Any:
    """Return a model that reads each layer from the checkpoint as a forward pass reaches it."""
    reader = LayerReader(folder, shape, dtype)
    for stack, count in reader.stacks.items():
        layer = reader.model.get_submodule(f"{stack}.layers.0")
        _run_as_stack(layer, count, partial(reader.read, stack))
    return reader.model


def their_logits(config: Any, files: WeightFiles, converter: Converter) -> torch.Tensor:
    """Compute transformers' logits for the probe. It finds its weights by its own names."""
    if config.is_encoder_decoder:
        return _their_encoder_decoders_logits(config, files, converter.shape)
    model, batch = _one_layer_model(config), _probe(converter.shape)
    layer = model.get_submodule(converter.layers)[0]
    _fill(model, "", files)
    _run_as_stack(
        layer, config.num_hidden_layers, lambda n: _fill(layer, f"{converter.layers}.{n}", files)
    )
    mask = additive_mask(batch.spans)
    return model(
        batch.tokens, attention_mask=mask, position_ids=batch.position_ids, use_cache=False
    ).logits


def _their_encoder_decoders_logits(config: Any, files: WeightFiles, shape: Shape) -> torch.Tensor:
    """Give each row's prefix to the encoder. Before its last position the logits are 0, as ours."""
    model, batch = _one_layer_model(config), _probe(shape)
    for stack in (model.encoder, model.decoder):
        stack.embed_tokens = model.shared
    _fill(model, "", files)
    for stack, count in (("encoder", config.num_layers), ("decoder", config.num_decoder_layers)):
        layer = model.get_submodule(f"{stack}.block.0")
        _run_as_stack(layer, count, partial(_fill_block, layer, stack, files))
    logits = torch.zeros(*batch.tokens.shape, shape.vocab_size)
    for row, tokens, prefix in zip(logits, batch.tokens, batch.spans[:, 0, 1], strict=True):
        inputs = F.pad(tokens[prefix:], (1, 0), value=shape.decoder_start_token_id)
        output = model(tokens[None, :prefix], decoder_input_ids=inputs[None], use_cache=False)
        row[prefix - 1 :] = output.logits[0]
    return logits


def require_one_embedding(files: WeightFiles) -> None:
    """Refuse stacks whose embeddings differ. Files may hold the shared one under a stack's name."""
    for name in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"):
        if files.stored_name(name) and not files.stored_name("shared.weight"):
            files.aliases["shared.weight"] = name
        if files.stored_name(name) and not files.read(name).equal(files.read("shared.weight")):
            raise UsageError(
                f"{name} is not shared.weight, but here both stacks have one embedding"
            )


def _fill_block(block: torch.nn.Module, stack: str, files: WeightFiles, number: int) -> None:
    """Load one block's weights. Only the first stores the relative bias, which all use."""
    _fill(block, f"{stack}.block.{number}", files, kept="relative_attention_bias.weight")


def require_same_logits(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Refuse logits that differ by more than rounding explains. Returns the max error.

    A trained model can amplify rounding at a few positions of random text. A wrong weight or
    setting shows at most of them, so the tight bound is on the median position.
    """
    if not theirs.isfinite().all():
        raise UsageError("transformers' own logits are not finite, so the weights are damaged")
    errors, scale = (ours - theirs).abs().amax(-1), max(1.0, float(theirs.abs().max()))
    difference = float(errors.max())
    if not (float(errors.median()) <= 1e-4 * scale and difference <= 1e-2 * scale):
        raise UsageError(
            f"the converted model's logits differ by {difference:.3g}, so nothing was written. "
            "It has a setting that is not converted, or it amplifies rounding a thousandfold"
        )
    return difference


def _probe(shape: Shape) -> Batch:
    """Build a causal row and one with a prefix. Positions lie apart, to show rotary scaling."""
    length = min(PROBE_TOKENS, shape.max_position_embeddings)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(shape.vocab_size, (2, length + 1), generator=generator)
    batch = build_batch(tokens, [1, max(1, length // 2)])
    stride = min(PROBE_POSITIONS, shape.max_position_embeddings) // length
    return batch._replace(position_ids=batch.position_ids * stride)


def _one_layer_model(config: Any) -> Any:
    gc.collect()  # our model is held by cycles
    transformers, config = require("transformers", "hf"), copy.deepcopy(config)
    config.num_hidden_layers, builder = 1, transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        config.num_decoder_layers, builder = 1, transformers.AutoModelForSeq2SeqLM
    with require("transformers.initialization", "hf").no_init_weights():
        model = builder.from_config(
            config, dtype=torch.float32, attn_implementation="sdpa", trust_remote_code=False
        )
    model.tie_weights()
    return model.eval()


def _fill(module: torch.nn.Module, prefix: str, files: WeightFiles, kept: str = "") -> None:
    for name, parameter in module.named_parameters(prefix):
        if kept and name.endswith(kept):
            continue
        tensor = files.read(name)
        if tensor.shape != parameter.shape or not tensor.is_floating_point():
            raise UsageError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but config.json implies floats {list(parameter.shape)}"
            )
        parameter.copy_(tensor)


def _run_as_stack(layer: Any, count: int, load: Callable[[int], object]) -> None:
    """Make one layer stand for `count`: its forward pass loads and runs each of them in turn."""
    forward = layer.forward

    def run_all(hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        for number in tqdm(range(count), "Checking", unit="layer", leave=False, disable=None):
            load(number)
            output = forward(hidden_states, *args, **kwargs)
            hidden_states = output[0] if isinstance(output, tuple) else output
        return output

    layer.forward = run_all

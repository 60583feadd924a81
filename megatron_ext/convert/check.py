"""Checking a conversion by its logits. Each side reads its own files, a layer at a time."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from megatron_ext.config.shape import Shape
from megatron_ext.convert.base import Converter
from megatron_ext.convert.layers import LayerReader
from megatron_ext.convert.weight_files import WeightFiles
from megatron_ext.masks import Batch, additive_mask, build_batch
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

PROBE_TOKENS, PROBE_POSITIONS = 32, 512


def our_logits(folder: Path, shape: Shape, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A checkpoint's logits for the probe, with its weights rounded to `dtype`."""
    reader, batch = LayerReader(folder, shape, dtype), _probe(shape)
    _run_as_stack(reader.model.decoder.layers[0], shape.num_layers, reader.read)
    return reader.model(batch.tokens, batch.position_ids, batch.spans)[..., : shape.vocab_size]


def their_logits(config: Any, files: WeightFiles, converter: Converter) -> torch.Tensor:
    """transformers' logits for the probe. It finds its weights by its own names, not the table."""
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


def require_same_logits(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Refuse logits that differ by more than rounding explains. Returns the max error.

    A trained model can amplify rounding at a few positions of random text. A wrong weight or
    setting shows at most of them, so the tight bound is on the median position.
    """
    errors, scale = (ours - theirs).abs().amax(-1), max(1.0, float(theirs.abs().max()))
    difference = float(errors.max())
    if not (float(errors.median()) <= 1e-4 * scale and difference <= 1e-2 * scale):
        raise UsageError(
            f"the converted model's logits differ by {difference:.3g}, so nothing was written. "
            "Are its weights finite, and is transformers at version 5?"
        )
    return difference


def _probe(shape: Shape) -> Batch:
    """A causal row and one with a prefix. Positions lie apart, or rotary scaling would not show."""
    length = min(PROBE_TOKENS, shape.max_position_embeddings)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(shape.vocab_size, (2, length + 1), generator=generator)
    batch = build_batch(tokens, [1, max(1, length // 2)])
    stride = min(PROBE_POSITIONS, shape.max_position_embeddings) // length
    return batch._replace(position_ids=batch.position_ids * stride)


def _one_layer_model(config: Any) -> Any:
    gc.collect()  # our model is held by cycles
    transformers, config = require("transformers", "hf"), copy.deepcopy(config)
    config.num_hidden_layers = 1
    with require("transformers.initialization", "hf").no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="sdpa", trust_remote_code=False
        )
    model.tie_weights()
    return model.eval()


def _fill(module: torch.nn.Module, prefix: str, files: WeightFiles) -> None:
    for name, parameter in module.named_parameters(prefix):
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
        for number in range(count):
            load(number)
            output = forward(hidden_states, *args, **kwargs)
            hidden_states = output[0] if isinstance(output, tuple) else output
        return output

    layer.forward = run_all

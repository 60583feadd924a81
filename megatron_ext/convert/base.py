"""The converter seam: how a transformers model family names and arranges Megatron's weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, ClassVar

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.config.shape import Shape
from megatron_ext.objectives.base import Objective, find_objective
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.util.errors import UsageError
from megatron_ext.util.registry import members

ANY_FAMILY: dict[str, list[Any]] = {
    "is_causal": [None, True],
    "per_layer_config": [None, {}],
    "kv_sharing_modes": [None],
    "num_kv_shared_layers": [None, 0],
    "transformers_weights": [None, "model.safetensors", "model.safetensors.index.json"],
}
LAYER_TYPES = ["full_attention", "sliding_attention"]


class Weight:
    """A table entry: the transformers modules whose rows, stacked, make one Megatron tensor."""

    def __init__(self, *modules: str, qkv: bool = False, transposed: bool = False) -> None:
        self.modules = modules
        self.qkv = qkv  # Megatron keeps each query group's Q, K and V together
        self.transposed = transposed  # stored as [in, out]

    def split(self, tensor: torch.Tensor, shape: Shape) -> list[torch.Tensor]:
        """Split Megatron's tensor into one for each module."""
        parts = tensor.chunk(len(self.modules))
        if self.qkv:
            parts = tuple(tensor[rows] for rows in _qkv_rows(shape))
            parts = parts if len(self.modules) > 1 else (torch.cat(parts),)
        return [(part.t() if self.transposed else part).contiguous() for part in parts]

    def join(self, parts: list[torch.Tensor], shape: Shape) -> torch.Tensor:
        """Join the modules' tensors into Megatron's, which undoes `split`."""
        tensor = _stacked([part.t() if self.transposed else part for part in parts])
        return tensor[torch.cat(_qkv_rows(shape)).argsort()] if self.qkv else tensor


def _stacked(blocks: list[torch.Tensor]) -> torch.Tensor:
    """Concatenate the blocks, without copying a lone block such as the embedding."""
    return torch.cat(blocks) if len(blocks) > 1 else blocks[0]


def _qkv_rows(shape: Shape) -> list[torch.Tensor]:
    """Return the rows of Megatron's `linear_qkv` that hold Q, K and V."""
    head, groups = shape.kv_channels, shape.num_query_groups
    sizes = [shape.num_attention_heads // groups * head, head, head]
    rows = torch.arange(groups * sum(sizes)).view(groups, -1)
    return [part.flatten() for part in rows.split(sizes, dim=1)]


class Converter(ABC):
    """A model family, bound to a shape. A subclass is a weight table and a configuration."""

    name: ClassVar[str]  # transformers' `model_type`
    architecture: ClassVar[str] = "decoder"
    card: ClassVar[str] = ""  # the template of an export's README, where the usual one is wrong
    layers: ClassVar[str]  # the module that lists the layers
    # By Megatron's checkpoint key, less "weight" or "bias". A layer's names are relative to it.
    weights: ClassVar[dict[str, Weight]]

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    @property
    def base_module(self) -> str:
        """Name the module that holds everything but the head."""
        return self.layers.partition(".")[0]

    @staticmethod
    def pretraining_objective(tokenizer: Tokenizer | None) -> Objective:
        """Return the objective of an imported model that records none. A decoder's is causal."""
        return find_objective("prefix").from_record({"prefix_length": "none"})

    def in_layer(self, stack: str, number: int, key: str) -> tuple[str, Weight]:
        """Return what the names of a layer's tensor begin with, and its entry."""
        return f"{self.layers}.{number}.", self.weights[key]

    @abstractmethod
    def to_config(self) -> dict[str, Any]:
        """Return the arguments of the family's configuration that come closest to the shape."""

    @staticmethod
    @abstractmethod
    def to_shape(config: dict[str, Any]) -> Shape:
        """Read a configuration. Raises `UsageError` for a setting that has no counterpart."""

    def unexpressed(self) -> list[str]:
        """List the shape's settings that a round trip through the configuration loses."""
        try:
            kept = self.to_shape(self.to_config()).as_fields()
        except UsageError as error:
            return [f"this shape: {error}"]
        if not self.shape.use_rope_scaling:  # then the factor has no effect
            kept = kept | {"rope_scaling_factor": self.shape.rope_scaling_factor}
        fields = self.shape.as_fields()
        return [f"{key}={value}" for key, value in fields.items() if value != kept[key]]

    def export_weights(self, shards: list[ShardedTensor]) -> dict[str, torch.Tensor]:
        """Return one process's shards under the family's names. Some are views."""
        tensors: dict[str, torch.Tensor] = {}
        for weight, names, blocks in self._entries(shards):
            parts = weight.split(_stacked(blocks), self.shape)
            tensors.update(zip(names, parts, strict=True))
        return tensors

    def import_weights(self, shards: list[ShardedTensor], read: Callable[[str], Any]) -> None:
        """Fill one process's shards with the tensors that `read` gives for the family's names."""
        for weight, names, blocks in self._entries(shards):
            tensor = weight.join([read(name) for name in names], self.shape)
            for block, rows in zip(blocks, tensor.chunk(len(blocks)), strict=True):
                block.copy_(rows)

    def _entries(self, shards: list[ShardedTensor]) -> Iterator[tuple[Weight, list[str], list]]:
        """Yield each tensor's entry, its names in the family, and its blocks of rows."""
        for key, layer, blocks in grouped_blocks(shards):
            kind = "weight" if key.endswith("weight") else "bias"
            stack, _, own = key.removesuffix(kind).rpartition(".layers.")
            parent, weight = (
                self.in_layer(stack, layer[0], own) if layer else ("", self.weights[own])
            )
            names = [f"{parent}{module}.{kind}" for module in weight.modules]
            yield weight, names, blocks


def grouped_blocks(shards: list[ShardedTensor]) -> Iterator[tuple[str, tuple[int, ...], list]]:
    """Yield each tensor's key, its layer's number if it has one, and its blocks of rows."""
    for (key, layer), group in groupby(
        shards, lambda shard: (shard.key, shard.global_offset[: shard.prepend_axis_num])
    ):
        yield key, layer, [shard.data for shard in group]


def require_settings(config: dict[str, Any], supported: dict[str, list[Any]]) -> None:
    """Refuse, by name, a setting whose value is not among those listed for it."""
    for key, values in supported.items():
        if key in config and config[key] not in values:
            known = " or ".join(str(value) for value in values if value is not None)
            only = f", only {known}" if known else ""
            raise UsageError(f"{key}={config[key]} has no counterpart here{only}")


def require_full_attention(config: dict[str, Any], context: int) -> None:
    """Refuse the settings of transformers' masks and caches that would hide or show other keys.

    Every family obeys them, and the comparison of logits cannot see them: it brings its own mask.
    """
    require_settings(config, ANY_FAMILY)
    kinds = config.get("layer_types") or ["sliding_attention"]
    for kind in kinds:
        require_settings({"layer_types": kind}, {"layer_types": LAYER_TYPES})
    for key in ("sliding_window", "attention_chunk_size"):
        # Qwen2 alone leaves its window unused where no layer is said to slide.
        is_unused = config.get("use_sliding_window") and "sliding_attention" not in kinds
        if (window := config.get(key)) and window < context and not is_unused:
            fix = f"set max_position_embeddings to {window} in config.json to stay in one window"
            if config.get("model_type") == "gpt2":  # its table of positions cannot shrink
                fix = "take it out of config.json to let the model see all of its context"
            raise UsageError(f"{key}={window} cannot be combined with a prefix: {fix}")


def families() -> dict[str, type[Converter]]:
    return members(Converter)


def _candidates(shape: Shape) -> list[Converter]:
    plain = shape.without_drafter()  # which travels beside the model
    return [cls(plain) for cls in families().values() if cls.architecture == shape.architecture]


def export_family(shape: Shape) -> str | None:
    """Name the first family that can express `shape`, if any. Does not import transformers."""
    return next((each.name for each in _candidates(shape) if not each.unexpressed()), None)


def converter_for(shape: Shape, preferred: str | None = None) -> Converter:
    """Return a family that fits, if possible the `preferred` one, or say what the nearest lacks."""
    if not (converters := _candidates(shape)):
        raise UsageError(f"no family of transformers has the architecture {shape.architecture}")
    nearest = min(converters, key=lambda each: (len(each.unexpressed()), each.name != preferred))
    if lost := nearest.unexpressed():
        raise UsageError(f"transformers' {nearest.name} cannot express {', '.join(lost)}")
    return nearest

"""Summing the squares of this rank's weights, gradients and activations, for each layer."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor

from megatron_ext.checkpoint.optimizer_state import TrainingState
from megatron_ext.models.streams import LayerMasks


class Squares(NamedTuple):
    """One rank's sums of squares, by the part of the model."""

    gradients: dict[str, float]  # as the optimizer got them: unscaled and clipped
    weights: dict[str, float]
    activations: dict[str, float]
    counts: dict[str, int]  # of the activations


class LayerMeter:
    """Measures one step, through hooks that last only as long as that step.

    Weights and gradients are read at their places in a checkpoint, where each value counts once in
    any layout. Activations give a mean, so it does no harm that tensor parallelism, recomputation
    or a repeated step shows all of a layer's several times.
    """

    def __init__(self, chunks: Sequence[Any], state: TrainingState) -> None:
        self._masters = state.masters
        self._gradients, self._weights, self._activations = _Sums(), _Sums(), _Sums()
        self._counts: Counter[str] = Counter()
        self._weights.add_shards(state.weights())
        self._hooks = [state.optimizer.optimizer.register_step_pre_hook(self._see_gradients)]
        for name, layer in (each for chunk in chunks for each in _layers(chunk)):
            hook = partial(self._see_output, name)
            self._hooks.append(layer.register_forward_hook(hook, with_kwargs=True))

    def finish(self) -> Squares:
        """Remove the hooks, wait for the device, and return the sums."""
        for hook in self._hooks:
            hook.remove()
        sums = (self._gradients, self._weights, self._activations)
        gradients, weights, activations = (each.on_host() for each in sums)
        return Squares(gradients, weights, activations, dict(self._counts))

    def _see_gradients(self, optimizer: Any, *_: Any) -> None:
        """Read what is about to be stepped. DeepSpeed steps one group at a time, and frees it."""
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for shard in self._masters:
            if id(shard.master) in stepped and shard.master.grad is not None:
                self._gradients.add_shards(shard.cut(shard.master.grad))

    def _see_output(self, name: str, _layer: Any, _args: Any, options: Any, output: Any) -> None:
        hidden = _without_padding(output[0].detach(), options.get("packed_seq_params"))
        self._activations.add(name, hidden)
        self._counts[name] += hidden.numel()


class _Sums:
    """Sums of squares by name, which stay on their device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def add(self, name: str, values: Tensor) -> None:
        # Row by row, since a GPU would first copy all values to sum them in float64.
        rows = torch.linalg.vector_norm(values, dim=-1, dtype=torch.float32)
        total = rows.double().square().sum()
        self._sums[name] = self._sums[name] + total if name in self._sums else total

    def add_shards(self, shards: Iterable[ShardedTensor]) -> None:
        for shard in shards:
            if is_main_replica(shard.replica_id):
                self.add(_part(shard), shard.data)

    def on_host(self) -> dict[str, float]:
        values = torch.stack(list(self._sums.values())).tolist() if self._sums else []
        return dict(zip(self._sums, values, strict=True))


def whole_norms(ranks: Sequence[Squares], clipped_by: float) -> dict[str, dict[str, float]]:
    """Combine all ranks' sums into norms, and undo the division of the gradients by clipping."""
    gradients, weights, activations, counts = map(_added, zip(*ranks, strict=True))
    return {
        "grad_norm": {part: math.sqrt(x) * clipped_by for part, x in gradients.items()},
        "weight_norm": {part: math.sqrt(x) for part, x in weights.items()},
        "activation_rms": {
            part: math.sqrt(x / counts[part]) for part, x in activations.items() if counts[part]
        },
    }


def _added(ranks: Iterable[dict[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for sums in ranks:
        for part, value in sums.items():
            totals[part] += value
    return totals


def _part(place: ShardedTensor) -> str:
    """Name the part that a weight belongs to, such as `decoder.3` or `decoder.final_layernorm`."""
    first = str(place.key).partition(".")[0]
    if place.prepend_axis_num:
        return f"{first}.{place.global_offset[0]}"
    return first if first == "embedding" else str(place.key).rsplit(".", 1)[0]


def _layers(chunk: Any) -> Iterator[tuple[str, Any]]:
    """Yield a model chunk's layers, each named by its number in the whole stack."""
    model = get_attr_wrapped_model(chunk, "placements", return_model_obj=True)
    paths = {
        _part(places[0]): ".".join(name.split(".")[:3])  # as in `decoder.layers.0`
        for name, places in model.placements.items()
        if places[0].prepend_axis_num
    }
    return ((part, model.get_submodule(path)) for part, path in paths.items())


def _without_padding(hidden: Tensor, masks: Any) -> Tensor:
    """Drop the end of an encoder-decoder's stream, whose length depends on the layout."""
    if not isinstance(masks, LayerMasks):
        return hidden
    stream, start = masks.own.queries, 0
    if len(hidden) < stream.size:  # sequence parallelism
        start = parallel_state.get_tensor_model_parallel_rank() * len(hidden)
    return hidden[: max(0, len(stream.places) - start)]

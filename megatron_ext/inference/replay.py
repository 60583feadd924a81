"""Decoding on a GPU: each pass after the prompt's replays one CUDA graph over a fixed cache.

A model keeps its latest graph and cache, so that the next call of the same sizes starts at once.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_ext.config.fast_paths import IN_THE_LAYER
from megatron_ext.config.kernels import find_kernel
from megatron_ext.inference.passes import Pass, PassInputs
from megatron_ext.models.architecture import Architecture
from megatron_ext.models.attention import KeyValueCache
from megatron_ext.models.decoder import SemiAutoregressiveGPT
from megatron_ext.models.layer import HasFastPaths, has_foreign_hook, is_common
from megatron_ext.ops import plan
from megatron_ext.ops.flash import SPLIT_KEYS
from megatron_ext.ops.kernels import Workload, compiler_obstacle, rank_kernels
from megatron_ext.ops.selfcheck import fault_of

COMPILATIONS = 64  # of each fused function: one for each size of batch and depth of drafts


@contextmanager
def forward_passes(
    model: Architecture, rows: int, capacity: int, depth: int, compiles: bool
) -> Iterator[Pass]:
    """Put the model into evaluation mode with caches, and yield what runs its passes."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), model.decoding(capacity):
            forward = Pass(model, depth)
            if _can_replay(forward):
                forward = ReplayedPass(model, depth, _graph_for(forward, rows, capacity, compiles))
            yield forward
    finally:
        for module, training in modes.items():
            module.training = training


def _can_replay(forward: Pass) -> bool:
    model = forward.model
    if model.device.type != "cuda" or type(model) is not SemiAutoregressiveGPT:
        return False
    dtype, width = next(model.parameters()).dtype, model.shape.kv_channels
    work = Workload(model.device, dtype, width, queries=1, backward=False)
    kernel = find_kernel(rank_kernels(forward.layers[0].kernel, work)[0][0])
    is_whole = model.pg_collection.mp.size() == 1 and is_common(model.config)
    is_watched = any(map(has_foreign_hook, model.modules()))  # a replay would pass over the hook
    return is_whole and not (kernel.plans_on_host or is_watched or torch.is_autocast_enabled())


class Graph:
    """The caches and the captured pass for some sizes. It holds no reference to its model."""

    def __init__(self, key: Any, layers: int, rows: int, capacity: int, compiles: bool) -> None:
        self.key, self.rows, self.capacity, self.compiles = key, rows, capacity, compiles
        self.caches = [KeyValueCache(capacity, rows) for _ in range(layers)]
        self.captured: Any = None
        self.has_failed = False
        self.inputs: PassInputs
        self.angles: Tensor
        self.outputs: tuple[Tensor, Tensor]


_graphs: weakref.WeakKeyDictionary[Architecture, Graph] = weakref.WeakKeyDictionary()


def _graph_for(forward: Pass, rows: int, capacity: int, compiles: bool) -> Graph:
    """Round the sizes up, so that few graphs serve all calls."""
    model, rows = forward.model, 1 << (rows - 1).bit_length()
    capacity += -capacity % SPLIT_KEYS
    compiles = compiles and not compiler_obstacle(model.device)
    weights = [(each.data_ptr(), each.dtype) for each in model.parameters()]
    modes = (forward.layers[0].kernel, torch.is_inference_mode_enabled(), compiles)
    key = (rows, capacity, forward.depth, model.objective.block_size, modes, weights)
    if model not in _graphs or _graphs[model].key != key:
        _graphs[model] = Graph(key, len(forward.layers), rows, capacity, compiles)
    return _graphs[model]


class ReplayedPass(Pass):
    """Reads the prompts eagerly, and replays every later pass."""

    is_replayed = True

    def __init__(self, model: Architecture, depth: int, graph: Graph) -> None:
        super().__init__(model, depth)
        self._graph, self._has_read_prompts = graph, False
        for layer, cache in zip(self.layers, graph.caches, strict=True):
            layer.cache = cache.cleared()

    def __call__(self, inputs: PassInputs, scored: int) -> tuple[Tensor, Tensor]:
        graph, is_first, self._has_read_prompts = self._graph, not self._has_read_prompts, True
        if not (is_first or graph.captured or graph.has_failed):
            expected = super().__call__(inputs, scored)[0]
            if fault := fault_of(partial(self._capture_and_compare, inputs, expected)):
                graph.has_failed = True
                message = f"the CUDA graph of decoding failed its check: {fault}; using plain torch"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        if is_first or graph.has_failed:
            return super().__call__(inputs, scored)
        return self._replay(inputs)

    def _replay(self, inputs: PassInputs) -> tuple[Tensor, Tensor]:
        graph, rows = self._graph, len(inputs.tokens)
        for buffer, values in zip(graph.inputs, inputs, strict=True):
            buffer[:rows] = values
        graph.captured.replay()
        hidden, logits = graph.outputs
        return hidden[:, :rows], logits[:rows]

    def _capture_and_compare(self, inputs: PassInputs, expected: Tensor) -> str | None:
        """Capture on blank inputs. A replay on the real ones must give the `expected` states."""
        graph, captured = self._graph, torch.cuda.CUDAGraph()
        graph.inputs = PassInputs(*(x.new_zeros(graph.rows, *x.shape[1:]) for x in inputs))
        graph.inputs.columns.fill_(graph.capacity - 1)  # no span reaches this one
        with self._fused(), torch._dynamo.config.patch(recompile_limit=COMPILATIONS):
            self._run_from_buffers()  # it compiles what the capture needs
            with torch.cuda.graph(captured):
                graph.outputs = self._run_from_buffers()
        graph.captured = captured
        if self.model.shape.position_embedding_type == "rope":  # Megatron's cache may let it go
            graph.angles = self.model.rotary_pos_emb(
                self.model.max_sequence_length, packed_seq=True
            )
        error = float((self._replay(inputs)[0] - expected).float().norm() / expected.float().norm())
        # Fused kernels round less often, and the difference grows from layer to layer.
        is_close = error <= max(16 * torch.finfo(expected.dtype).eps, 4e-3)
        return None if is_close else f"its hidden states are off by {error:.2g}"

    def _run_from_buffers(self) -> tuple[Tensor, Tensor]:
        graph, read = self._graph, self._graph.inputs.tokens.shape[1]
        inputs = graph.inputs.with_drafts(read, self.depth, self.model.max_sequence_length)
        tensors: dict[str, Any] = {"spans": inputs.spans}
        if not self.depth:
            tensors["drafts"] = None  # so that no adapter runs
        blank = torch.zeros(inputs.spans.shape, dtype=torch.int32)
        spans = plan.stand_in(blank, tensors, graph.capacity)
        return self.through_slots(inputs._replace(spans=spans), read, graph.capacity)

    @contextmanager
    def _fused(self) -> Iterator[None]:
        modules = [each for each in self.model.modules() if isinstance(each, HasFastPaths)]
        before = [each.fast_paths for each in modules]
        try:
            for each in modules:
                each.fast_paths = frozenset(IN_THE_LAYER if self._graph.compiles else ())
            yield
        finally:
            for each, paths in zip(modules, before, strict=True):
                each.fast_paths = paths

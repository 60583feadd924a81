"""The fast path `graphs`: a stage's layers run as CUDA graphs, one forward and one backward.

A graph reads and writes fixed addresses. So each micro-batch in flight has graphs of its own,
into whose buffers its hidden states, spans and rotary angles are copied. The embedding, the loss,
the pipeline's exchanges and Megatron's activation recomputation stay outside the graphs.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.utils import unwrap_model
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_ext.config.kernels import find_kernel
from megatron_ext.masks import Batch
from megatron_ext.models.context_parallel import context_shard
from megatron_ext.models.layer import has_foreign_hook
from megatron_ext.ops import plan
from megatron_ext.ops.selfcheck import fault_of, find_difference
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.tuning.fast_paths import UPSTREAM, first_failure
from megatron_ext.training.tuning.layer_inputs import LayerInputs

OWN_RANDOM_STATE = "model-parallel-rng"  # Megatron's name for a tensor-parallel rank's own


class Inputs(NamedTuple):
    hidden: Tensor
    spans: Tensor  # frozen, on the host
    rotary: Tensor | None

    def on_device(self) -> dict[str, Tensor]:
        rotary = {} if self.rotary is None else {"rotary": self.rotary}
        return {"hidden": self.hidden} | rotary | plan.device_tensors(self.spans, self.hidden)

    def new_buffers(self) -> dict[str, Tensor]:
        return {name: x.detach().clone() for name, x in self.on_device().items()}

    def reading(self, buffers: dict[str, Tensor]) -> Inputs:
        """Return inputs that lie in `buffers`, and from which nothing has been derived yet."""
        own = {name: x.detach() for name, x in buffers.items()}
        hidden, rotary = own.pop("hidden").requires_grad_(), own.pop("rotary", None)
        return Inputs(hidden, plan.stand_in(self.spans, own), rotary)


class Slot(NamedTuple):
    """The graphs of one micro-batch in flight."""

    buffers: dict[str, Tensor]
    forward: Any
    backward: Any  # None for the first pass of recomputed layers
    inner_outputs: list[Tensor]  # of all layers but the last, for the hooks on them


class Segment:
    """Consecutive layers, of which the first replays the graphs and the others pass on results."""

    def __init__(self, chunk: Any, layers: Sequence[Any], passing: Tensor) -> None:
        self.chunk, self.layers, self.slots = chunk, layers, list[Slot]()
        self.passing = passing  # every result and gradient enters or leaves a graph through it
        self.free: deque[Slot] = deque()
        self._outputs: deque[Tensor] = deque()
        self._parameters = [p for layer in layers for p in layer.parameters() if p.requires_grad]
        self._buckets: dict[Any, list[Tensor]] = {}
        for parameter in self._parameters:
            self._buckets.setdefault(chunk.param_to_bucket_group[parameter], []).append(parameter)
        # Attention's dropout draws from the rank's own random state, which this then mirrors.
        forks = chunk.config.attention_dropout and not chunk.config.sequence_parallel
        self._generator = torch.Generator(passing.device) if forks else None

    def capture(
        self, like: Inputs, buffers: dict[str, Tensor], pool: Any, scratch_pool: Any
    ) -> None:
        """Add a slot. Its activations stay in `pool`, and nothing stays in `scratch_pool`."""
        x, spans, rotary = like.reading(buffers)
        forward, backward, outputs = torch.cuda.CUDAGraph(), None, [x]
        if self._generator:
            with warnings.catch_warnings(action="ignore"):  # torch 2.11 needs it, and 2.14 not
                forward.register_generator_state(self._generator)
        with self._capturable(), _capturing(forward, pool):
            for layer in self.layers:
                outputs.append(layer(outputs[-1], spans, rotary_pos_emb=rotary)[0])
            self.passing.copy_(outputs[-1].detach())
        if torch.is_grad_enabled():
            # The others get their gradients inside their matmuls, as the eager pass has shown.
            rest = [p for p in self._parameters if not p.grad_added_to_main_grad]
            with _capturing(backward := torch.cuda.CUDAGraph(), scratch_pool):
                x_grad, *grads = torch.autograd.grad(outputs[-1], [x, *rest], self.passing)
                for parameter, grad in zip(rest, grads, strict=True):
                    parameter.main_grad.add_(grad)
                self.passing.copy_(x_grad)
        self.slots.append(Slot(buffers, forward, backward, [y.detach() for y in outputs[1:-1]]))

    @contextlib.contextmanager
    def _capturable(self) -> Iterator[None]:
        """Replace what reads the random state on the host: Megatron's fork and its checkpoint."""
        with contextlib.ExitStack() as stack:
            tracker = tensor_parallel.get_cuda_rng_tracker()
            stack.enter_context(_replaced(tracker, "fork", self._fork))
            for attention in (layer.self_attention for layer in self.layers):
                attend = attention.core_attention
                if find_kernel(attend.kernel).keeps_scores:  # the others have nothing to free
                    options = {"use_reentrant": False, "preserve_rng_state": False}
                    attend = partial(checkpoint, attend, **options)
                stack.enter_context(_replaced(attention, "_checkpointed_attention_forward", attend))
            yield

    @contextlib.contextmanager
    def _fork(self) -> Iterator[None]:
        default = torch.cuda.default_generators[torch.cuda.current_device()]
        shared = default.graphsafe_get_state()
        default.graphsafe_set_state(self._generator)  # type: ignore[arg-type]
        try:
            yield
        finally:
            default.graphsafe_set_state(shared)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        self.free = deque(slot for slot in self.slots if slot.backward)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_replaced(self.layers[0], "forward", self._first_layer))
            for layer in self.layers[1:]:
                stack.enter_context(_replaced(layer, "forward", self._later_layer))
            yield

    def _first_layer(
        self, hidden_states: Tensor, attention_mask: Tensor, rotary_pos_emb: Any = None, **_: Any
    ) -> tuple[Tensor, None]:
        if torch.is_grad_enabled() and not self.free:
            raise RuntimeError("more micro-batches are in flight than the graphs were made for")
        slot = self.free.popleft() if torch.is_grad_enabled() else self.slots[0]
        for name, x in Inputs(hidden_states, attention_mask, rotary_pos_emb).on_device().items():
            slot.buffers[name].copy_(x.detach())
        self._outputs = deque([*slot.inner_outputs, _Replay.apply(hidden_states, self, slot)])
        return self._later_layer()

    def _later_layer(self, *_: Any, **__: Any) -> tuple[Tensor, None]:
        return self._outputs.popleft(), None

    def await_weights(self) -> None:
        """Finish gathering the weights, as Megatron's hook on each module would."""
        if self.chunk.remove_forward_pre_hook_handles:
            for bucket in self._buckets:
                self.chunk._finish_param_sync_for_bucket_group(bucket)

    def forward(self, slot: Slot) -> Tensor:
        self.await_weights()
        states = tensor_parallel.get_cuda_rng_tracker().states_
        if self._generator:
            self._generator.set_state(states[OWN_RANDOM_STATE])
        slot.forward.replay()
        if self._generator:
            states[OWN_RANDOM_STATE] = self._generator.get_state()
        return self.passing.clone()

    def backward(self, slot: Slot, grad: Tensor) -> Tensor:
        self.passing.copy_(grad)
        slot.backward.replay()
        self.free.append(slot)
        for bucket, parameters in reversed(self._buckets.items()):  # as each one's hook would
            if self.chunk.ddp_config.overlap_grad_reduce and bucket.is_last_microbatch:
                for parameter in parameters:
                    bucket.register_grad_ready(parameter, self.chunk.force_all_reduce)
        return self.passing.clone()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _hidden: Tensor, segment: Segment, slot: Slot) -> Tensor:
        ctx.segment, ctx.slot = segment, slot
        return segment.forward(slot)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.segment.backward(ctx.slot, grad), None, None


def _capturing(graph: Any, pool: Any) -> Any:
    # Relaxed, because NCCL's watchdog and the loader's pinning thread call CUDA meanwhile.
    stream = torch.cuda.current_stream()
    return torch.cuda.graph(graph, pool, stream, capture_error_mode="relaxed")


@contextlib.contextmanager
def _replaced(owner: Any, method: str, replacement: Any) -> Iterator[None]:
    vars(owner)[method] = replacement
    try:
        yield
    finally:
        del vars(owner)[method]


class Graphs:
    """Captures and checks the graphs of this rank's model chunks, which serve inside steps only."""

    def __init__(self, settings: Settings, ranks: Ranks, warn: Callable[[str], None]) -> None:
        self._settings, self._ranks, self._warn = settings, ranks, warn
        self._segments: list[Segment] = []
        self._step = contextlib.ExitStack()
        self.pooled_bytes = 0  # which the graphs hold, and torch does not count as allocated

    def capture(self, chunks: list[Any], batches: list[Batch], beat: Callable[[], None]) -> None:
        """Capture on one batch, and keep the graphs if they are right on another. Collective."""
        scratch_pool, run = torch.cuda.graph_pool_handle(), self._settings.run
        layer = LayerInputs(run, self._settings.choices.device)
        with contextlib.ExitStack() as stack:
            checks = []
            for chunk in chunks:  # all of them first, while no graph holds any memory
                chunk.zero_grad_buffer()
                stack.enter_context(chunk.no_sync())
                checks.append(_Check(chunk, layer, batches))
                beat()
            for work in (partial(self._capture_chunk, scratch_pool), self._compare):
                for check, count in zip(checks, self._in_flight(len(chunks)), strict=True):
                    # A capture sends nothing, so a rank may fail in it while its peers do not.
                    faults = self._ranks.gather(fault_of(partial(work, check, count)))
                    beat()
                    if failure := first_failure("graphs", faults):
                        return self.close(failure)
        torch.cuda.empty_cache()
        self.pooled_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def _in_flight(self, chunks: int) -> list[int]:
        """Count each chunk's most micro-batches in flight, at any batch size of the run."""
        stage = parallel_state.get_pipeline_model_parallel_rank()
        group = self._settings.flags.microbatch_group_size_per_vp_stage
        sizes = {stretch.size for stretch in self._settings.schedule.batches.stretches(0, 0)}
        layout = replace(self._settings.run.layout, chunks=chunks)
        counts = (replace(layout, global_batch_size=n).in_flight(stage, group) for n in sizes)
        return [max(each) for each in zip(*counts, strict=True)]

    def _capture_chunk(self, scratch_pool: Any, check: _Check, in_flight: int) -> None:
        like, passing = check.first, torch.zeros_like(check.first.hidden)
        recomputed, layers = _recomputed_and_other_layers(check.block)
        shared = like.new_buffers() if recomputed else {}
        for part in recomputed:  # they keep nothing between passes, so they share everything
            self._segments.append(segment := Segment(check.chunk, part, passing))
            for wants_gradients in (False, True):
                with torch.set_grad_enabled(wants_gradients):
                    segment.capture(like, shared, scratch_pool, scratch_pool)
        size = max(1, -(-len(layers) // self._settings.run.layout.graph_segments))
        for part in itertools.batched(layers, size):
            self._segments.append(segment := Segment(check.chunk, part, passing))
            for _ in range(in_flight):
                own_pool = torch.cuda.graph_pool_handle()
                segment.capture(like, like.new_buffers(), own_pool, scratch_pool)

    def _compare(self, check: _Check, in_flight: int) -> str | None:
        self.begin_step()
        with self._step:
            return check.find_fault(in_flight)

    def begin_step(self) -> None:
        layers = (layer for segment in self._segments for layer in segment.layers)
        if any(has_foreign_hook(module) for layer in layers for module in layer.modules()):
            self.close("a callback has put a hook on the layers, so graphs are no longer used")
        for segment in self._segments:
            self._step.enter_context(segment.replaying())

    def end_step(self) -> None:
        self._step.close()

    def close(self, warning: str | None = None) -> None:
        """Free the graphs. NCCL cannot close a communicator while a graph still holds it."""
        self.end_step()
        for slot in (slot for segment in self._segments for slot in segment.slots):
            for graph in filter(None, (slot.forward, slot.backward)):
                graph.reset()
        self._segments, self.pooled_bytes = [], 0
        if warning:
            self._warn(warning)


def _recomputed_and_other_layers(block: Any) -> tuple[list[Sequence[Any]], list[Any]]:
    """Return the runs of layers that Megatron recomputes as one, and the layers after them."""
    layers, count = list(block.layers), block.config.recompute_num_layers
    if block.config.recompute_granularity != "full":
        return [], layers
    if block.config.recompute_method == "uniform":
        return list(itertools.batched(layers, count)), []
    return [[layer] for layer in layers[:count]], layers[count:]


class _Check:
    """An eager pass through a chunk's layers on the second batch, which a replay must equal.

    The replay gets the opposite gradient, so that the weights' gradients must cancel in Megatron's
    buffers, and no copy of them is needed. The eager pass also compiles whatever the layers need.
    """

    def __init__(self, chunk: Any, layer: LayerInputs, batches: list[Batch]) -> None:
        model = unwrap_model(chunk)
        self.chunk, self.block = chunk, model.decoder
        self.first, self._second = (_inputs(model, layer, batch) for batch in batches)
        self._upstream = layer.hidden().detach() * UPSTREAM
        x, y = self._forward()
        y.backward(self._upstream)
        self._expected, self._norms = [y.detach(), x.grad], self._gradient_norms()

    def find_fault(self, in_flight: int) -> str | None:
        """Replay every slot, also after a fault, since tensor-parallel peers take part."""
        faults = []
        for number, (x, y) in enumerate([self._forward() for _ in range(in_flight)]):
            y.backward(-self._upstream)
            names = ("output", "input's gradient")
            faults.append(find_difference(names, [y, -x.grad], self._expected))
            if number == 0:
                allowed = max(4 * torch.finfo(y.dtype).eps, 4e-3) * self._norms
                if not (self._gradient_norms() <= allowed).all():
                    faults.append("a weight's gradient differs")
        return next(filter(None, faults), None)

    def _forward(self) -> tuple[Any, Tensor]:
        tensor_parallel.model_parallel_cuda_manual_seed(0)  # each step seeds itself anew
        hidden, spans, rotary = self._second
        self.block.set_input_tensor(x := hidden.detach().requires_grad_())
        y = self.block(x, spans, rotary_pos_emb=rotary)
        self.block.set_input_tensor(None)
        return x, y

    def _gradient_norms(self) -> Tensor:
        grads = (p.main_grad for p in self.block.parameters() if p.requires_grad)
        norms = [torch.linalg.vector_norm(grad, dtype=torch.float32) for grad in grads]
        return torch.stack([*norms, self._upstream.new_zeros((), dtype=torch.float32)])


def _inputs(model: Any, layer: LayerInputs, batch: Batch) -> Inputs:
    shard = context_shard(batch)
    spans = model.frozen_spans(shard.tokens, batch.spans)
    return Inputs(layer.hidden(), spans, model.rotary_angles(shard.position_ids))

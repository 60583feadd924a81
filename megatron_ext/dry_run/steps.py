"""The few steps of a dry run, with a validation and a save, and what is measured in them."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

from megatron.core.dist_checkpointing.mapping import is_main_replica
from megatron.core.utils import get_attr_wrapped_model
from megatron.training import global_vars, training
from megatron.training.callbacks import Callback, CallbackContext
from tqdm import tqdm

from megatron_ext.data.dataset import Samples
from megatron_ext.dry_run.samples import extreme_micro_batches
from megatron_ext.masks import Batch
from megatron_ext.optimizers import muon
from megatron_ext.simulation.gpu import SimulatedGpu, calling_line, storage_of
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.step import ForwardStep

# What an allocation is for, where the module that makes it tells.
USES = {"cross_entropy": "logits", "megatron_fsdp": "gathered layers"}


@dataclass
class Measurement:
    """What one rank of a pipeline stage allocated and sent."""

    position: int
    kernel: str = ""
    timed_kernels: list[str] = field(default_factory=list)
    peaks: dict[str, int] = field(default_factory=dict)  # by the phase of the run
    parts: dict[str, int] = field(default_factory=dict)  # of the highest peak, by their use
    sent_bytes: dict[tuple[str, tuple[int, ...]], float] = field(default_factory=dict)  # a step
    scored_share: float = 0.0  # of the fullest micro-batch
    saved_bytes: int = 0  # by a rank in this place of the first replica
    resident_bytes: int = 0
    summary: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class MeasuringSteps(Callback):
    """Steers Megatron's loop through three short steps, and reads the GPU's books.

    The first creates the optimizer's state. The third has enough micro-batches to fill a
    pipeline, and its difference from the second gives the traffic of each further micro-batch.
    """

    def __init__(self, gpu: SimulatedGpu, settings: Settings, position: int) -> None:
        self._gpu, self._settings, self.result = gpu, settings, Measurement(position)
        layout = settings.run.layout
        fewest, filled = 1, layout.pp + 1
        if layout.chunks > 1:  # an interleaved schedule takes its micro-batches in groups
            fewest = settings.flags.microbatch_group_size_per_vp_stage or layout.pp
            filled = 2 * fewest
        self._counts = (fewest, fewest, min(layout.micro_batches, filled))
        self._sent: list[Counter[Any]] = []  # in each step's passes
        self._phase, self._use, self._step = "start-up", "optimizer", 0
        gpu.memory.current_use = self._current_use

    @contextlib.contextmanager
    def progress_line(self) -> Iterator[None]:
        """Show the passes done, on the standard error that the trainer is about to redirect."""
        layout = self._settings.run.layout
        name, passes = f"stage {self.result.position} of {layout.pp}", sum(self._counts)
        with open(os.dup(2), "w") as terminal:
            layout_of_line = "{desc}: {n}/{total} micro-batches, {elapsed}"
            self._bar = tqdm(
                desc=name,
                total=passes * layout.chunks,
                file=terminal,
                bar_format=layout_of_line,
                mininterval=0.1 if terminal.isatty() else 10,
            )
            with self._bar:
                yield

    def on_setup_start(self, context: CallbackContext) -> None:
        self._context = context
        choose = training.get_forward_backward_func
        vars(training)["get_forward_backward_func"] = lambda **how: self._shortened(choose(**how))
        mock.patch.object(ForwardStep, "__call__", self._measured(ForwardStep.__call__)).start()
        chosen = self._chosen_samples()
        mock.patch.object(Samples, "__getitems__", chosen).start()

    def on_data_init_start(self, context: CallbackContext) -> None:
        for use, tensor in _model_state(context.model):
            self._gpu.memory.set_use(storage_of(tensor), use)
        self._gpu.memory.rename_use("gathered layers", "optimizer")  # the master weights' shards
        self._use = "activations"  # of the CUDA graphs, which are captured next
        self._config = config = global_vars.get_run_config()
        # The summary has described the real run, which may be shorter than these steps.
        schedule = self._settings.schedule
        budget = max(schedule.course.samples_after(len(self._counts) + 1), schedule.course.budget)
        schedule.course = replace(schedule.course, budget=budget)
        config.train.train_iters = schedule.last_step
        config.validation.eval_interval = config.checkpoint.save_interval = len(self._counts)
        config.train.exit_interval = len(self._counts)

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._gpu.sent_bytes.clear()
        self._begin("step", "activations")

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._gpu.memory.rename_use("update", "optimizer")  # what the update has left is state
        self._step += 1
        if self._step == len(self._counts):
            self._extend_traffic()
            self._begin("save", "temporaries")

    def on_eval_start(self, context: CallbackContext) -> None:
        self._begin("validation", "activations")

    def on_eval_end(self, context: CallbackContext) -> None:
        self._begin("save", "temporaries")

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        self._begin("end", "temporaries")

    def pieces_of_all_ranks(self, own: list[muon.Piece], group: Any) -> list[list[muon.Piece]]:
        """Stand in for the peers' pieces of Muon's matrices. One of them holds all the others."""
        flags, is_replicated = self._settings.flags.values, self._settings.flags.sharding == "none"
        places = (place for chunk in self._context.model for place in _places(chunk))
        matrices = {x for y in filter(muon.is_matrix, places) for x in muon.matrices_of(y, flags)}
        everyones: list[list[muon.Piece]] = [[] for _ in range(group.size())]
        for matrix in sorted(matrices):
            rows, columns = matrix.shape
            held = sum(piece.size for piece in own if piece.matrix == matrix) // columns
            copies = self._settings.run.layout.dp_cp - 1 if is_replicated else 0
            rest = muon.Piece(matrix, range(held, rows), range(columns), is_sent=True)
            copy = rest._replace(rows=range(rows), is_sent=False)
            everyones[group.rank() - 1] += [rest, *[copy] * copies]
        everyones[group.rank()] = own
        return everyones

    def note_summary(self, summary: dict[str, str], warnings: list[str], *_: Any) -> None:
        self.result.summary, self.result.warnings = summary, warnings
        self.result.kernel = summary["kernel"].partition(":")[0]

    def note_save(self, staging: Path, shards: list[Any], _group: Any) -> None:
        """Stand in for the writer, which takes one dense shard at a time to the host.

        A replica's last index is its data-parallel rank, which need not be the first here.
        """
        staging.rmdir()
        for shard in shards:
            if is_main_replica(shard.replica_id[:-1]):
                self.result.saved_bytes += shard.data.contiguous().nbytes

    def _begin(self, phase: str, use: str) -> None:
        """Note the peak of the phase that ends."""
        memory, peaks = self._gpu.memory, self.result.peaks
        if memory.peak_bytes >= max(peaks.values(), default=0):
            self.result.parts = dict(memory.peak_by_use)
        peaks[self._phase] = max(peaks.get(self._phase, 0), memory.peak_bytes)
        memory.reset_peak()
        self._phase, self._use = phase, use

    def _current_use(self) -> str:
        line = calling_line()
        return next((use for module, use in USES.items() if module in line), self._use)

    def _shortened(self, schedule: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a pipeline schedule, so that it runs the dry run's few micro-batches."""

        def run(**options: Any) -> Any:
            if options["forward_only"]:
                return schedule(**options | {"num_microbatches": self._counts[0]})
            before = self._gpu.sent_bytes.copy()
            losses = schedule(**options | {"num_microbatches": self._counts[self._step]})
            self._sent.append(self._gpu.sent_bytes - before)
            self._begin("update", "update")
            return losses

        return run

    def _measured(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the forward step. What is allocated after it, going backward, is temporary."""

        def run(*arguments: Any) -> Any:
            self._use = "activations"
            result = forward(*arguments)
            self._use = "temporaries"
            self._bar.update(self._phase == "step")
            return result

        return run

    def _chosen_samples(self) -> Callable[..., list[Batch]]:
        """Return a reader that gives the fullest micro-batch each time.

        The second step gets the emptiest, where that fills an encoder or has another mask.
        """
        rows = self._settings.run.layout.micro_batch_size
        extremes: list[Batch] = []

        def read(samples: Samples, indices: list[int]) -> list[Batch]:
            if not extremes:  # the first to be read are the training samples
                for chosen in extreme_micro_batches(samples, rows, self._settings.train_samples):
                    extremes.append(samples.batch(chosen))
                self.result.scored_share = float(extremes[0].loss_mask.bool().float().mean())
            differs = len(self._settings.run.shape.stacks) > 1 or samples.prefix_from
            batch = extremes[1] if differs and self._step == 1 else extremes[0]
            return [Batch(*(each[n % rows] for each in batch)) for n in range(len(indices))]

        return read

    def _extend_traffic(self) -> None:
        """Extend the traffic of the last two steps to that of a whole one."""
        (few, many), (in_few, in_many) = self._counts[1:], self._sent[1:]
        further = self._settings.run.layout.micro_batches - many
        for key, size in self._gpu.sent_bytes.items():
            each = (in_many[key] - in_few[key]) / (many - few) if further else 0
            self.result.sent_bytes[key] = size + further * each


def _places(chunk: Any) -> list[Any]:
    placements = get_attr_wrapped_model(chunk, "placements")
    return [blocks[0] for blocks in placements.values()]


def _model_state(chunks: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the tensors that hold a rank's weights and gradients, each with its use."""
    for chunk in chunks:
        if sharded := getattr(chunk, "param_and_grad_buffer", None):
            for group in sharded.parameter_groups:
                weights = group.model_weight_buffer or group.main_weight_buffer
                yield "weights", weights.data
                if group.main_grad_buffer:  # a frozen group has none
                    yield "gradients", group.main_grad_buffer.data
        else:
            for weight in chunk.parameters():
                yield "weights", weight
                if weight.requires_grad:
                    yield "gradients", weight.main_grad

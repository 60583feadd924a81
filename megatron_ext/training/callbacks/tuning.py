"""Settling the attention kernel and the fast paths, after the data and before the model."""

from __future__ import annotations

from typing import Any

import torch
from megatron.training.callbacks import CallbackContext

from megatron_ext.config.fast_paths import IN_THE_LAYER, graph_obstacle
from megatron_ext.models.architecture import model_class
from megatron_ext.models.attention import use_kernel
from megatron_ext.models.layer import uncommon_options, use_fast_paths
from megatron_ext.patches import foreach_clipping
from megatron_ext.training.callbacks.data import Datasets
from megatron_ext.training.graphs import Graphs
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.processes.watchdog import Watchdog
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.tuning import fast_paths
from megatron_ext.training.tuning.kernel_choice import choose_kernel
from megatron_ext.training.tuning.layer_inputs import LayerInputs

TIMED_MICRO_BATCHES = 4
# Megatron's flags that watch the layers' tensors from the host.
WATCHING = ("tensor_metrics", "save_activations_interval", "save_dgrads_interval")


class Tuning:
    """Checks the kernels and the fast paths, and gives the model those that passed."""

    def __init__(
        self,
        settings: Settings,
        config: Any,
        data: Datasets,
        graphs: Graphs,
        ranks: Ranks,
        watchdog: Watchdog,
    ) -> None:
        """Prepare the checks. `config` is Megatron's `TransformerConfig`."""
        self._run, self._choices, flags = settings.run, settings.choices, settings.flags
        self._data, self._graphs, self._ranks, self._beat = data, graphs, ranks, watchdog.beat
        runs_without_gradients = bool(flags.eval_iters or flags.recompute_granularity == "full")
        self._layer = LayerInputs(self._run, self._choices.device, runs_without_gradients)
        uncommon = uncommon_options(config)
        unused = IN_THE_LAYER if uncommon else ()
        self._wanted = [name for name in self._run.fast_paths or () if name not in unused]
        self._on_the_host = [*uncommon, *flags.chosen(*WATCHING)]

    def choose(self, context: CallbackContext) -> None:
        layer, ranks, beat = self._layer, self._ranks, self._beat
        on_gpu = layer.device.type == "cuda"
        batches = self._batches(TIMED_MICRO_BATCHES if on_gpu else 0)
        masks_of = model_class(self._run.shape).attention_spans
        spans = [mask for batch in batches for mask in masks_of(batch.spans)]
        checked = [name for name in self._wanted if name != "graphs"]  # they need the model
        self.paths, warnings = fast_paths.check_paths(checked, layer, ranks, beat)
        self.kernel = choose_kernel(
            layer, spans, self._choices.scores_fit, self._has_graphs, ranks, beat
        )
        self.warnings = self.kernel.warnings + warnings
        if self._has_graphs(self.kernel.name):
            self.paths.append("graphs")
            ranks.leave_default_stream()
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def _batches(self, count: int) -> list[Any]:
        train: Any = self._data.splits[0]
        return [train.batch(each) for each in train.of_both_masks(self._layer.rows, count)]

    def _has_graphs(self, kernel: str) -> bool:
        return "graphs" in self._wanted and not self._graph_obstacle(kernel)

    def _graph_obstacle(self, kernel: str) -> str | None:
        if self._layer.device.type != "cuda":
            return "they need a GPU"
        if self._on_the_host:
            return f"--{self._on_the_host[0].replace('_', '-')} needs the host inside the layers"
        too_large = None if self._choices.graphs_fit(kernel) else "their memory would not fit"
        return graph_obstacle(self._run, kernel, self.paths) or too_large

    def capture_graphs(self, context: CallbackContext) -> None:
        if "graphs" in self.paths:
            self._graphs.capture(context.model, self._batches(2), self._beat)

    def apply(self, context: CallbackContext) -> None:
        for chunk in context.model:
            use_kernel(chunk, self.kernel.name)
            use_fast_paths(chunk, frozenset(self.paths))
        if "optimizer" in self.paths and context.optimizer is not None:
            foreach_clipping.apply()
            for each in getattr(context.optimizer, "chained_optimizers", [context.optimizer]):
                fast_paths.fuse_optimizer(each.optimizer)

    def summary(self) -> dict[str, str]:
        reason = "as in the checkpoint" if self._choices.kernel_is_kept else self.kernel.reason
        obstacle = "graphs" in self._wanted and self._graph_obstacle(self.kernel.name)
        return {
            "kernel": f"{self.kernel.name}: {reason} (checked against the reference)",
            "fast paths": (", ".join(self.paths) or "none"),
            **({"graphs": f"off: {obstacle}"} if obstacle else {}),
        }

    def choices(self) -> dict[str, Any]:
        """Return the choices that a checkpoint stores, so that a resume stays exact."""
        chosen = {"micro_batch_size": self._layer.rows, "kernel": self.kernel.name}
        return chosen | {"made_for": self._choices.made_for}

"""Settling the attention kernel and the fast paths, after the data and before the model."""

from __future__ import annotations

from typing import Any

import torch
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.config.fast_paths import IN_THE_LAYER
from megatron_ext.models.architecture import model_class
from megatron_ext.models.attention import use_kernel
from megatron_ext.models.layer import is_common, use_fast_paths
from megatron_ext.patches import foreach_clipping
from megatron_ext.training.callbacks.data import Datasets
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.processes.watchdog import Watchdog
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.tuning import fast_paths
from megatron_ext.training.tuning.kernel_choice import choose_kernel
from megatron_ext.training.tuning.layer_inputs import LayerInputs

TIMED_MICRO_BATCHES = 4


class Tuning(Callback):
    """Checks the kernels and the fast paths, and gives the model those that passed."""

    def __init__(
        self, settings: Settings, config: Any, data: Datasets, ranks: Ranks, watchdog: Watchdog
    ) -> None:
        """Prepare the checks. `config` is Megatron's `TransformerConfig`."""
        self._run, self._choices, flags = settings.run, settings.choices, settings.flags
        self._data, self._ranks, self._beat = data, ranks, watchdog.beat
        runs_without_gradients = bool(flags.eval_iters or flags.recompute_granularity == "full")
        self._layer = LayerInputs(self._run, self._choices.device, runs_without_gradients)
        unused = () if is_common(config) else IN_THE_LAYER
        self._wanted = [name for name in self._run.fast_paths or () if name not in unused]

    def on_setup_start(self, context: CallbackContext) -> None:
        layer, ranks, beat = self._layer, self._ranks, self._beat
        on_gpu = layer.device.type == "cuda"
        train: Any = self._data.splits[0]
        timed = train.of_both_masks(layer.rows, TIMED_MICRO_BATCHES if on_gpu else 0)
        batches = (train.batch(indices).spans for indices in timed)
        masks_of = model_class(self._run.shape).attention_spans
        spans = [mask for batch in batches for mask in masks_of(batch)]
        self.kernel = choose_kernel(layer, spans, self._choices.scores_fit, ranks, beat)
        self.paths, warnings = fast_paths.check_paths(self._wanted, layer, ranks, beat)
        self.warnings = self.kernel.warnings + warnings
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def on_data_init_start(self, context: CallbackContext) -> None:
        for chunk in context.model:
            use_kernel(chunk, self.kernel.name)
            use_fast_paths(chunk, frozenset(self.paths))
        if "optimizer" in self.paths and context.optimizer is not None:
            foreach_clipping.apply()
            for each in getattr(context.optimizer, "chained_optimizers", [context.optimizer]):
                fast_paths.fuse_optimizer(each.optimizer)

    def summary(self) -> dict[str, str]:
        reason = "as in the checkpoint" if self._choices.kernel_is_kept else self.kernel.reason
        kept = " (as in the checkpoint)" if self._choices.paths_are_kept else ""
        return {
            "kernel": f"{self.kernel.name}: {reason} (checked against the reference)",
            "fast paths": (", ".join(self.paths) or "none") + kept,
        }

    def choices(self) -> dict[str, Any]:
        """Return the choices that a checkpoint stores, so that a resume stays exact."""
        chosen = {"micro_batch_size": self._layer.rows, "kernel": self.kernel.name}
        return chosen | {"made_for": self._choices.made_for}

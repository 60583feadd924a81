"""Settling the attention kernel and the fast paths, once the data is there and before the model."""

from __future__ import annotations

from typing import Any

import torch
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.models.layer import is_common, use_fast_paths
from megatron_ext.patches import foreach_clipping
from megatron_ext.training import fast_paths
from megatron_ext.training.kernel_choice import choose_kernel
from megatron_ext.training.record import Recorder
from megatron_ext.training.settings import Run
from megatron_ext.training.summary import summarize

TIMED_MICRO_BATCHES = 4


class Tuning(Callback):
    def __init__(self, run: Run, config: Any, data: Any, recorder: Recorder) -> None:
        self._run, self._config, self._data, self._recorder = run, config, data, recorder

    def on_setup_start(self, context: CallbackContext) -> None:
        run, flags, sizes = self._run, self._run.flags, self._sizes()
        asked = flags.attention_kernel
        if kept := asked == "auto" and run.kept_choices.get("kernel"):
            asked = kept
        train, rows = self._data.splits[0], run.layout.micro_batch_size
        firsts = range(0, rows * TIMED_MICRO_BATCHES, rows) if run.budget else ()
        spans = [
            torch.stack([sample.spans for sample in train.__getitems__(range(first, first + rows))])
            for first in firsts
        ]
        scores_fit = not run.budget or run.budget.fits(run.layout, keeps_scores=True)
        kernel = choose_kernel(asked, sizes, spans, run.ranks, scores_fit, run.watchdog.beat)
        paths, warnings = fast_paths.check_paths(
            self._wanted(), sizes, run.ranks, run.watchdog.beat
        )
        if run.budget:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self._config.model.attention_kernel = run.kernel = kernel.name
        self._paths = frozenset(paths)
        run.warnings += kernel.warnings + warnings
        reason = "as in the checkpoint (checked against the reference)" if kept else kernel.reason
        summary = summarize(run, f"{kernel.name}: {reason}", paths)
        run.ranks.together(lambda: self._recorder.begin(summary))

    def on_data_init_start(self, context: CallbackContext) -> None:
        for chunk in context.model:
            use_fast_paths(chunk, self._paths)
        if "optimizer" in self._paths and context.optimizer is not None:
            foreach_clipping.apply()
            for each in getattr(context.optimizer, "chained_optimizers", [context.optimizer]):
                fast_paths.fuse_optimizer(each.optimizer)

    def _wanted(self) -> list[str]:
        run, flags = self._run, self._run.flags
        unwanted = {fast_paths.SWITCHES[name] for name in flags.chosen(*fast_paths.SWITCHES)}
        if not is_common(self._config.model.transformer):
            unwanted |= {*fast_paths.IN_THE_LAYER}
        if run.shape.position_embedding_type != "rope":
            unwanted.add("rotary")
        if flags.optimizer != "adam":
            unwanted.add("optimizer")
        if flags.engine == "deepspeed":  # it takes gradients from autograd
            unwanted.add("weight-gradients")
        wanted = fast_paths.wanted_paths(flags.fast_paths, run.device)
        return [name for name in wanted if name not in unwanted]

    def _sizes(self) -> fast_paths.LayerSizes:
        run, flags, layout = self._run, self._run.flags, self._run.layout
        return fast_paths.LayerSizes(
            run.shape,
            run.device,
            run.dtype,
            torch.float32 if self._config.ddp.grad_reduce_in_fp32 else run.dtype,
            flags.seq_length,
            layout.micro_batch_size,
            layout.tp,
            layout.sequence_parallel,
            run.shape.padded_vocab_size(layout.tp, flags.make_vocab_size_divisible_by),
            flags.hidden_dropout,
            flags.attention_dropout,
            bool(self._config.validation.eval_iters or flags.recompute_granularity == "full"),
        )

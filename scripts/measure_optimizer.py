"""Train one process under the given flags, and print what its optimizer takes in memory and time.

The first step is left out of the times. They are CPU time on a CPU, and wall time on a GPU.
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any

import torch
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.pretrain import main


def now() -> float:
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class Measure(Callback):
    def on_train_start(self, context: CallbackContext) -> None:
        self._optimizer = context.optimizer.optimizer
        self._starts: dict[str, float] = {}
        self._seconds: dict[str, list[float]] = {"step": [], "update": []}
        self._optimizer.register_step_pre_hook(lambda *_: self._start("update"))
        self._optimizer.register_step_post_hook(lambda *_: self._stop("update"))

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._start("step")

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._stop("step")

    def on_train_end(self, context: CallbackContext) -> None:
        state: list[Any] = [x for each in self._optimizer.state.values() for x in each.values()]
        state += filter(torch.is_tensor, vars(self._optimizer).values())
        lines = [f"moments: {sum(each.nbytes for each in state) / 2**20:,.1f} MiB"]
        lines += [f"{k}: {statistics.median(v[1:]):.3f} s" for k, v in self._seconds.items()]
        self.report = "\n".join(lines)

    def _start(self, name: str) -> None:
        self._starts[name] = now()

    def _stop(self, name: str) -> None:
        self._seconds[name].append(now() - self._starts[name])


if __name__ == "__main__":
    measure = Measure()
    if status := main(callbacks=[measure]):
        sys.exit(status)
    print(measure.report)

"""Predict each training run in a CSV file, and compare it with its measurements."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_ext.config.kernels import find_kernel
from megatron_ext.config.layout import Layout
from megatron_ext.config.run import DTYPE_BYTES, RECOMPUTATIONS
from megatron_ext.config.shape import GPT2_VOCAB_SIZE, Shape
from megatron_ext.planner import hardware
from megatron_ext.planner.frameworks import MEGATRON_LM, find_framework
from megatron_ext.planner.hardware import FITTED, GIB, Cluster
from megatron_ext.planner.job import Job
from megatron_ext.planner.kernels import choose_kernel
from megatron_ext.planner.memory import DOES_NOT_FIT, FITS, TIGHT, peak_memory, verdict
from megatron_ext.planner.sheet import CsvRow, read_rows
from megatron_ext.planner.timing import step_time
from megatron_ext.util.errors import UsageError

REQUIRED = ("id", "gpu", "gpus", "layers", "hidden", "heads", "seq", "tp", "pp", "global_batch")
YES_NO = dict.fromkeys(("yes", "true", "y", "1"), True)
YES_NO |= dict.fromkeys(("no", "false", "n", "0"), False)
# ZeRO stage 2 is counted as stage 1, which overstates its gradients' memory.
ZERO_STAGES = {"0": "none", "1": "optimizer", "2": "optimizer", "3": "full"}
# For empty cells: GiB, GPUs a node, nominal Gbit/s a node, dtype.
USUAL = {
    "V100": (32, 4, 400, "fp16"),
    "A100": (80, 8, 1600, "fp16"),
    "H100": (80, 8, 3200, "bf16"),
    "H200": (141, 8, 3200, "bf16"),
    "CPU": (16, 8, 10, "fp32"),
}


class RowParser:
    """Builds a `Job` from a row, and notes each default taken. It reads no measured column."""

    def __init__(self, row: CsvRow, fitted: Mapping[str, float] = FITTED) -> None:
        self._row = row
        self.defaults: dict[str, Any] = {}
        try:
            self.job = self._job(fitted)
        except UsageError as error:
            raise UsageError(f"{row.where}: {str(error).removeprefix(f'{row.where}: ')}") from None

    def _or[T](self, column: str, value: T | None, default: T) -> T:
        return self.defaults.setdefault(column, default) if value is None else value

    def _count(self, column: str, default: int | None = None) -> int:
        value = self._row.count(column)
        if default is not None:
            return self._or(column, value, default)
        if value is None:
            raise UsageError(f"{column} is empty, and has no default")
        return value

    def _choice[T](self, column: str, choices: Mapping[str, T], default: T) -> T:
        return self._or(column, self._row.choice(column, choices), default)

    def _job(self, fitted: Mapping[str, float]) -> Job:
        row = self._row
        layers, hidden = self._count("layers"), self._count("hidden")
        heads, length = self._count("heads", max(1, hidden // 128)), self._count("seq", 2048)
        vocab = self._count("vocab", GPT2_VOCAB_SIZE)
        shape = Shape(layers, hidden, heads, vocab, length, kv_channels=max(1, hidden // heads))
        gpu = hardware.find_gpu(self._or("gpu", row.text("gpu") or None, "A100"), fitted)
        memory, per_node, nominal, dtype = USUAL[gpu.name]
        unstated = fitted.get(f"{gpu.name}.unstated_gbit", nominal)
        rate = self._or("internode_gbps_per_node", row.number("internode_gbps_per_node"), unstated)
        cluster = Cluster(
            gpu.name,
            gpu,
            self._or("gpu_mem_gb", row.number("gpu_mem_gb"), memory),
            self._count("gpus_per_node", per_node),
            hardware.find_network(hardware.usual_fabric(gpu), rate, fitted),
        )
        framework = find_framework(row.text("framework"))
        if framework is None:
            framework, self.defaults["framework"] = MEGATRON_LM, MEGATRON_LM.name
        dtype = self._choice("dtype", {name: name for name in DTYPE_BYTES}, dtype)
        kernel = "triton" if framework.fused_attention else "softmax"
        kernel = choose_kernel("auto" if framework.engine else kernel, gpu, dtype, length)
        if not self._choice("flash_attention", YES_NO, not find_kernel(kernel).keeps_scores):
            kernel = "softmax"
        elif find_kernel(kernel).keeps_scores:
            kernel = "tiled" if framework.engine else "triton"
        usual_recompute = "none" if framework.fused_attention else "full"
        recomputations = {name: name for name in RECOMPUTATIONS} | {"no": "none"}
        return Job(
            shape,
            length,
            self._layout(layers),
            dtype,
            self._choice("recompute", recomputations, usual_recompute),
            kernel,
            engine=framework.engine or Job.engine,
            cluster=cluster,
            framework=framework,
        )

    def _layout(self, layers: int) -> Layout:
        tp, pp, chunks = self._count("tp", 1), self._count("pp", 1), self._count("vpp", 1)
        gpus = self._count("gpus", tp * pp * (self._row.count("dp") or 1))
        dp = self._count("dp", max(1, gpus // (tp * pp)))
        if gpus != tp * pp * dp:
            raise UsageError(f"gpus is {gpus}, but tp x pp x dp is {tp} x {pp} x {dp}")
        if pp > layers + 2:
            raise UsageError(f"pp is {pp}, but there are only {layers} layers")
        share = (self._row.count("global_batch") or dp) // dp
        micro = self._count("micro_batch", math.gcd(share, 4) if pp == 1 and share else 1)
        batch = self._count("global_batch", micro * dp)
        if batch < micro * dp:
            raise UsageError(f"global_batch is {batch}, less than micro_batch {micro} x dp {dp}")
        if batch % (micro * dp):
            batch = self.defaults["global_batch"] = batch + -batch % (micro * dp)
        sharding = ZERO_STAGES[self._choice("zero_stage", {n: n for n in ZERO_STAGES}, "0")]
        is_split = self._choice("sequence_parallel", YES_NO, False)
        return Layout(gpus, micro, batch, tp, pp, chunks if pp > 1 else 1, sharding, is_split)


def predict_row(row: CsvRow, fitted: Mapping[str, float] = FITTED) -> dict[str, Any]:
    """Predict one row's run, and compare it with what the row says was measured."""
    parsed = RowParser(row, fitted)
    memory, seconds = peak_memory(parsed.job), step_time(parsed.job).seconds
    measured_seconds, measured_memory = row.number("step_seconds"), row.number("peak_mem_gb")
    # Any other reading is a lower bound, or includes the allocator's cache.
    true_peak = measured_memory if row.text("mem_kind").lower() in ("", "allocated") else None
    return {
        "id": row.cells.get("id", ""),
        "step_seconds": seconds,
        "peak_mem_gb": memory.allocated / GIB,
        "fits": memory.needed <= parsed.job.cluster.capacity,
        "verdict": verdict(parsed.job, memory),
        "measured_step_seconds": measured_seconds,
        "step_error": measured_seconds and seconds / measured_seconds - 1,
        "measured_peak_mem_gb": measured_memory,
        "memory_error": true_peak and memory.allocated / GIB / true_peak - 1,
        "measured_fits": row.choice("fits", YES_NO | {"oom": False}),
        "defaults": parsed.defaults,
    }


def predict_runs(path: Path | str) -> dict[str, Any]:
    """Predict every run of a CSV file, and summarize the errors."""
    runs = [predict_row(row) for row in read_rows(Path(path), REQUIRED)]
    return {"runs": runs, "summary": summarize(runs)}


def summarize(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the mean errors, and how the verdicts compare with what happened."""

    def mean_error(name: str) -> float | None:
        errors = [abs(run[name]) for run in runs if run[name] is not None]
        return statistics.fmean(errors) if errors else None

    def verdicts(did_fit: bool) -> dict[str, int]:
        given = [run["verdict"] for run in runs if run["measured_fits"] is did_fit]
        return {name: given.count(name) for name in (FITS, TIGHT, DOES_NOT_FIT)}

    outcomes = [(run["measured_fits"], run["fits"]) for run in runs]
    return {
        "mean_step_error": mean_error("step_error"),
        "mean_memory_error": mean_error("memory_error"),
        "out_of_memory": sum(measured is False for measured, _ in outcomes),
        "out_of_memory_predicted": outcomes.count((False, False)),
        "fitted": sum(measured is True for measured, _ in outcomes),
        "fitted_but_refused": outcomes.count((True, False)),
        "out_of_memory_verdicts": verdicts(False),
        "fitted_verdicts": verdicts(True),
    }

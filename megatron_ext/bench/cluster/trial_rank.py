"""Run one rank of a trial: train without checkpoints, and record the cause of a failure."""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
import threading
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import megatron_ext.training  # noqa: F401  (first, since it imports Megatron quietly)

# isort: split
import torch
from megatron.training import get_args
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config

from megatron_ext import pretrain
from megatron_ext.bench.cluster.trials import parse_size_flags
from megatron_ext.bench.timing import default_device, hardware_name
from megatron_ext.patches import checkpoint_hook
from megatron_ext.training.processes.out_of_memory import is_out_of_memory
from megatron_ext.util.files import write_atomically

SETTINGS = (
    "preset",
    "seq_length",
    "micro_batch_size",
    "global_batch_size",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "sharding",
    "sequence_parallel",
    "recompute_granularity",
    "attention_kernel",
    "prefix_length",
    "block_size",
    "engine",
    "context_parallel_size",
    "accumulate_allreduce_grads_in_fp32",
)


class _TrialCallback(Callback):
    """Records the trial's settings, and switches off saving."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_setup_start(self, context: CallbackContext) -> None:
        if os.environ["RANK"] != "0":
            return
        args = get_args()
        shape = get_run_config().model.shape
        setting = {
            "hardware": hardware_name(default_device()),
            "backend": torch.distributed.get_backend(),
            "torch": str(torch.__version__),
            "ranks": int(os.environ["WORLD_SIZE"]),
            "ranks_per_node": int(os.environ["LOCAL_WORLD_SIZE"]),
            "dtype": "fp16" if args.fp16 else "bf16" if args.bf16 else "fp32",
            "parameters": shape.parameter_count(),
            "shape": asdict(shape),
        } | {name: getattr(args, name) for name in SETTINGS}
        write_atomically(self._folder / "setting.json", json.dumps(setting))

    def on_data_init_start(self, context: CallbackContext) -> None:
        checkpoint_hook.apply(lambda step, on_saved: None)
        # With nothing to save, a rank whose partner has died need not wait to be killed.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)


def _abort(folder: Path, kind: str, reason: str) -> NoReturn:
    """Record why this rank failed, and exit at once: an orderly exit would hang in collectives."""
    rank = os.environ["RANK"]
    (folder / f"{kind}-{rank}").write_text(f"rank {rank}: {reason}")
    os._exit(1)


def _watch_memory(folder: Path, cap_gib: float) -> None:
    """Abort when resident memory passes the cap. An rlimit would count mapped libraries."""
    while resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20 <= cap_gib:
        time.sleep(0.01)
    _abort(folder, "memory", f"resident memory passed the cap of {cap_gib:g} GiB")


def _limit_memory(folder: Path, cap_gib: float) -> None:
    index = int(os.environ["LOCAL_RANK"])
    if not torch.cuda.is_available():
        threading.Thread(target=_watch_memory, args=(folder, cap_gib), daemon=True).start()
    elif index < torch.cuda.device_count():  # otherwise the trainer refuses
        total = torch.cuda.get_device_properties(index).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap_gib * 2**30 / total), index)


def _batch_flags(flags: list[str], micro_batches: int) -> list[str]:
    """Choose the global batch size here, since only the ranks know the world size."""
    given = parse_size_flags(flags)
    if given.global_batch_size:
        return []
    stages = given.pipeline_model_parallel_size or 1
    replicas = int(os.environ["WORLD_SIZE"]) // (stages * (given.tensor_model_parallel_size or 1))
    size = max(1, replicas) * stages * micro_batches * given.micro_batch_size
    return ["--global-batch-size", str(size)]


def _main(plan: dict[str, Any]) -> int:
    folder, flags = Path(plan["folder"]), plan["flags"]
    if plan["cap"]:
        _limit_memory(folder, plan["cap"])
    try:
        if plan["needs_cap"] and not (plan["cap"] or torch.cuda.is_available()):
            print("error: without a GPU, state a rank's memory with --memory-cap-gib", flush=True)
            status = 2
        else:
            flags += _batch_flags(flags, plan["micro_batches"])
            status = pretrain.main(flags, callbacks=[_TrialCallback(folder)])
    except Exception as error:
        traceback.print_exc()
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        _abort(folder, "memory" if is_out_of_memory(error) else "error", reason)
    if status == 2:
        (folder / f"refused-{os.environ['RANK']}").touch()
    return status


if __name__ == "__main__":
    sys.exit(_main(json.loads(sys.argv[1])))

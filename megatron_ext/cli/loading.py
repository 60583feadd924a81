"""Define the flags of the commands that run a trained model, and load the model by them."""

from __future__ import annotations

import argparse
import os
import warnings
from typing import Any

from megatron_ext.util.process import CUDA_QUEUES


class _TensorParallelSize(argparse.Action):
    """Stores the size and, under tensor parallelism, gives CUDA one queue.

    That must happen before a command imports Megatron, which starts CUDA.
    """

    def __call__(self, parser: Any, namespace: Any, size: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, size)
        if size > 1:
            os.environ.setdefault(CUDA_QUEUES, "1")


def add_model_flags(parser: argparse.ArgumentParser, nargs: Any = None) -> None:
    parser.add_argument(
        "folder", nargs=nargs, metavar="RUN", help="a run folder or an imported model"
    )
    group = parser.add_argument_group("large models, under `torchrun -m megatron_ext.cli`")
    group.add_argument(
        "--tensor-model-parallel-size", action=_TensorParallelSize, type=int, default=1, metavar="N"
    )
    group.add_argument("--pipeline-model-parallel-size", type=int, default=1, metavar="N")
    precision = group.add_mutually_exclusive_group()
    precision.add_argument("--fp16", action="store_true")
    precision.add_argument("--bf16", action="store_true")


def load(args: argparse.Namespace, folder: str | None = None) -> Any:
    from megatron_ext.models import load_model

    # Megatron's tensor parallelism calls deprecated collectives, which a user cannot change.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    names = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "fp16", "bf16")
    return load_model(folder or args.folder, **{name: getattr(args, name) for name in names})

"""Training: `torchrun -m megatron_ext.pretrain [flags]`, or `main` from a script of your own."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from megatron_ext.slurm import started
from megatron_ext.util.errors import UsageError, tell_torchrun
from megatron_ext.util.process import (
    ALLOCATOR,
    CUDA_QUEUES,
    raise_open_file_limit,
    set_allocator,
    set_cuda_queues,
    set_triton_cache,
)
from megatron_ext.util.streams import announce_start

if TYPE_CHECKING:
    from megatron_ext.objectives import CustomObjective

__all__ = ["main"]


def main(
    argv: Sequence[str] | None = None,
    *,
    callbacks: Sequence[Any] = (),
    objective: CustomObjective | None = None,
) -> int:
    """Train, once in a process, and return the exit status: 0, or 2 after a user's mistake.

    `argv` holds the flags, by default the command line's. `callbacks` are Megatron's
    (`megatron.training.callbacks.Callback`), and run after this package's own. `objective` makes
    the samples, in place of `--objective`: see `megatron_ext.objectives.CustomObjective`.
    """
    argv = sys.argv[1:] if argv is None else argv
    try:
        warnings = _prepare_cuda(argv)
        started.find_other_ranks()
        set_triton_cache(os.environ)
        raise_open_file_limit(int(os.environ.get("WORLD_SIZE", 1)))
        if {"-h", "--help", "--help-all"}.isdisjoint(argv):
            announce_start("checking the data and building the model", sys.stdout)
        from megatron_ext.training.job import run_job  # only now, since Megatron starts CUDA

        return run_job(argv, callbacks, warnings, objective)
    except UsageError as error:  # before the ranks have met, so each reports its own
        tell_torchrun(str(error))
        print(f"error: {error}", file=sys.stderr, flush=True)
        return 2
    except KeyboardInterrupt:
        return 130


def _prepare_cuda(argv: Sequence[str]) -> list[str]:
    """Set CUDA's variables, and return a warning if it has read them already."""
    before = dict(os.environ)
    set_cuda_queues(argv, os.environ)
    set_allocator(argv, os.environ)
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return []
    if settings := os.environ.get(ALLOCATOR[0]) if ALLOCATOR[0] not in before else None:
        torch._C._accelerator_setAllocatorSettings(settings)
    if (after := os.environ.get(CUDA_QUEUES)) == before.get(CUDA_QUEUES):
        return []
    command = f"export {CUDA_QUEUES}={after}" if after else f"unset {CUDA_QUEUES}"
    return [
        "CUDA had started before main() was called, as it does when Megatron is imported, so "
        f"communication may overlap less: run `{command}` before you launch"
    ]


if __name__ == "__main__":
    sys.exit(main())

"""Make the settings of a rank's process that must come before CUDA starts or a socket opens."""

from __future__ import annotations

import argparse
import contextlib
import os
import resource
import socket
import tempfile
from collections.abc import MutableMapping, Sequence
from pathlib import Path

from megatron_ext.util.errors import UsageError

CUDA_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
MAX_OPEN_FILES = 2**20  # Linux's usual ceiling
# A rank needs at least a socket to each other rank in the world's gloo group, about as many in
# Megatron's groups, and the files of CUDA, NCCL and the data.
FILES_PER_RANK, OTHER_FILES = 2, 256


def set_cuda_queues(argv: Sequence[str], environment: MutableMapping[str, str]) -> None:
    """Set CUDA's queues for these training flags. TP and CP want one, full sharding more.

    CUDA reads the variable once, when it starts, and importing Megatron starts it. So the flags are
    read here without Megatron's parser, which also reports any mistake in them later.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--tensor-model-parallel-size", dest="tp", type=int, default=1)
    parser.add_argument("--context-parallel-size", dest="cp", type=int, default=1)
    parser.add_argument("--sharding")
    parser.add_argument("--engine", default="megatron")
    parser.add_argument("--use-megatron-fsdp", action="store_true")
    parser.add_argument("--skip-train", action="store_true")
    with contextlib.suppress(argparse.ArgumentError):
        flags, _ = parser.parse_known_args(argv)
        is_full = flags.sharding == "full" or flags.use_megatron_fsdp
        if is_full and flags.engine == "megatron" and not flags.skip_train:
            if environment.get(CUDA_QUEUES) == "1":
                del environment[CUDA_QUEUES]
        elif flags.tp > 1 or flags.cp > 1:
            environment[CUDA_QUEUES] = "1"


def set_allocator(argv: Sequence[str], environment: MutableMapping[str, str]) -> None:
    """Let torch's allocator grow its segments, unless the user has configured it.

    Otherwise it reserves half as much again as it allocates. NCCL cannot register such memory.
    """
    if "--use-nccl-ub" not in argv and environment.keys().isdisjoint(ALLOCATOR):
        environment[ALLOCATOR[0]] = "expandable_segments:True"
    environment.setdefault("NCCL_GRAPH_REGISTER", "0")


def set_triton_cache(environment: MutableMapping[str, str]) -> None:
    """Give this rank a cache on its own node. Triton's is in the home folder, and races on NFS."""
    if "TRITON_CACHE_DIR" in environment or "TRITON_HOME" in environment:
        return
    folder = Path(tempfile.gettempdir(), f"sagpt-triton-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # its files are run as code
        raise UsageError(f"{folder} belongs to another user: set TRITON_CACHE_DIR")
    own = f"{socket.gethostname()}-{environment.get('LOCAL_RANK', 0)}"
    environment["TRITON_CACHE_DIR"] = str(folder / own)


def raise_open_file_limit(ranks: int = 0) -> None:
    """Raise the soft limit on open files to the hard one, which must suffice for `ranks`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    needed = FILES_PER_RANK * ranks + OTHER_FILES
    if ranks > 1 and limit < needed:
        raise UsageError(
            f"{ranks} ranks need at least {needed} open files each, and the hard limit on "
            f"{socket.gethostname()} is {limit}: have `ulimit -Hn` raised to {4 * needed}. "
            "Under Slurm that is LimitNOFILE in slurmd's service file"
        )
    if 0 <= soft < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))

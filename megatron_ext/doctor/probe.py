"""Probe torch and the kernels in a child process, since a broken build may crash or hang."""

from __future__ import annotations

import dataclasses
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from megatron_ext.doctor.facts import DetectedGpu, KernelCheck, Stack

TIMEOUT_SECONDS = 600  # on a GPU, flex is compiled for each precision
HEAD_DIM = 64
LENGTHS = (128, 1024)


def probe() -> Stack:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stack.json")
        _save(Stack(), path)
        # With -P, a checkout in the current folder cannot stand in for the installed package.
        code = f"import sys, {__name__} as probe; probe.examine(sys.argv[1])"
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-c", code, path],
                capture_output=True,
                text=True,
                errors="replace",
                timeout=TIMEOUT_SECONDS,
            )
            status = child.returncode
            ending = signal.strsignal(-status) if status < 0 else child.stderr.strip()[-300:]
        except subprocess.TimeoutExpired:
            ending = f"no answer in {TIMEOUT_SECONDS} s"
        stack = Stack(**(found := json.loads(path.read_text())))
    stack.gpus = [DetectedGpu(**gpu) for gpu in found["gpus"]]
    stack.checks = [KernelCheck(**check) for check in found["checks"]]
    if stack.stage != "done" and not stack.error:
        stack.error = f"the process ended early: {ending}"
    return stack


def examine(path: str) -> None:
    """Run the probe's stages in the child, saving before each so that a crash loses nothing."""
    stack = Stack()
    stages = {"torch": _torch, "devices": _devices, "kernels": _kernels, "checks": _checks}
    try:
        for stack.stage, look in stages.items():
            _save(stack, Path(path))
            look(stack)
        stack.stage = "done"
    except Exception as error:  # a broken library may fail in any way
        stack.error = str(error.__cause__ or error).strip()[:300] or type(error).__name__
    _save(stack, Path(path))


def _save(stack: Stack, path: Path) -> None:
    path.write_text(json.dumps(dataclasses.asdict(stack)))


def _torch(stack: Stack) -> None:
    import torch

    stack.torch, stack.cuda = str(torch.__version__), torch.version.cuda
    if stack.cuda:
        # The public get_arch_list() is empty whenever torch cannot use a GPU.
        stack.torch_targets = (torch._C._cuda_getArchFlags() or "").split()
        if torch.distributed.is_available() and torch.distributed.is_nccl_available():
            stack.nccl = ".".join(map(str, torch.cuda.nccl.version()))


def _devices(stack: Stack) -> None:
    import torch

    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        stack.gpus.append(
            DetectedGpu(gpu.name, 10 * gpu.major + gpu.minor, round(gpu.total_memory / 2**30))
        )


def _kernels(stack: Stack) -> None:
    from megatron_ext.ops import native

    stack.instruction_sets = list(native.cpu_instruction_sets())
    stack.built = list(native.cuda_architectures())


def _checks(stack: Stack) -> None:
    import torch

    from megatron_ext.ops.kernels import KERNELS, Workload, rank_kernels
    from megatron_ext.ops.selfcheck import find_fault
    from megatron_ext.util.errors import UsageError

    device, dtypes = torch.device("cpu"), {"fp32": torch.float32}
    if stack.gpus:
        device = torch.device("cuda", 0)
        dtypes["fp16"] = torch.float16
        if (stack.gpus[0].sm or 0) >= 80:
            dtypes["bf16"] = torch.bfloat16
    for precision, dtype in dtypes.items():
        work, sound = Workload(device, dtype, HEAD_DIM), set()
        for name in sorted(KERNELS.keys() - {"reference"}):
            obstacle = KERNELS[name].obstacle(work)
            fault = None if obstacle else find_fault(name, work)
            stack.checks.append(KernelCheck(name, device.type, precision, obstacle, fault))
            if not obstacle and not fault:
                sound.add(name)
        for length in LENGTHS:
            try:
                ranked = rank_kernels("auto", dataclasses.replace(work, queries=length))
            except UsageError:  # each kernel's obstacle is recorded above
                ranked = []
            taken = next((name for name, _ in ranked if name in sound), None)
            stack.auto[f"{precision}, {length} tokens"] = taken

"""Turn facts into problems, each with its fix. Nothing here looks at the machine."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from megatron_ext.doctor.facts import DetectedGpu, Facts
from megatron_ext.patches import TESTED_VERSIONS

V100 = 70
V100_TORCH = "2.10.0"
OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version

REBUILD = "pip install --force-reinstall --no-deps -e ."
IN_CHECKOUT = "# in megatron-ext's source folder"
GET_CUDA_12 = """export CUDA_HOME=$HOME/cuda-12.9  # with a CUDA 12 of your own, skip conda
conda create -y -p "$CUDA_HOME" -c conda-forge cuda-nvcc-impl=12.9 cuda-cuobjdump=12.9"""
V100_FIX = f"""{IN_CHECKOUT}
{GET_CUDA_12}
make TORCH={V100_TORCH}
# or without make, in a new environment: pip install torch=={V100_TORCH} -e ."""


@dataclass(frozen=True)
class Diagnosis:
    what: str
    fix: str


def judge(facts: Facts) -> tuple[list[Diagnosis], list[str]]:
    """Return the problems, and notes on what is worth knowing but stops nothing."""
    # Where torch or the build cannot serve the GPU, failed checks are only a symptom.
    causes = list(gpu_problems(facts))
    problems = [*_stack_problems(facts), *(causes or _check_problems(facts))]
    return [*problems, *_package_problems(facts)], list(_notes(facts))


def serves(sm: int, machine_code: Sequence[int], ptx: Sequence[int]) -> bool:
    """Tell whether a build runs on `sm`.

    Machine code serves later GPUs of its own generation, and PTX serves any later GPU.
    """
    return any(sm // 10 * 10 <= x <= sm for x in machine_code) or any(x <= sm for x in ptx)


def _gpus(facts: Facts) -> list[DetectedGpu]:
    return facts.stack.gpus or facts.gpus


def _is_hidden(facts: Facts) -> bool:
    return facts.environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def _torch_fix(facts: Facts) -> str:
    if any(gpu.sm == V100 for gpu in _gpus(facts)):
        return V100_FIX
    return f"{IN_CHECKOUT}\nrm -rf .venv && make  # or: pip install --force-reinstall torch"


def _stack_problems(facts: Facts) -> Iterator[Diagnosis]:
    stages = {
        "torch": ("torch cannot be imported", _torch_fix(facts)),
        "devices": ("torch cannot start CUDA", "Have this node's driver and GPUs checked."),
        "kernels": ("the compiled kernels cannot be loaded", f"{IN_CHECKOUT}\n{REBUILD}"),
        "checks": ("the kernel self-check did not finish", f"{IN_CHECKOUT}\n{REBUILD}"),
    }
    if facts.stack.error:
        what, fix = stages[facts.stack.stage]
        yield Diagnosis(f"{what}: {facts.stack.error}", fix)


def gpu_problems(facts: Facts) -> Iterator[Diagnosis]:
    torch_serves = True
    for sm, name in {gpu.sm: gpu.name for gpu in _gpus(facts) if gpu.sm}.items():
        if sm < V100:
            torch_serves = False
            fix = "Use a V100 or newer, or train on the CPU: export CUDA_VISIBLE_DEVICES="
            yield Diagnosis(f"the {name} (sm_{sm}) is too old for the kernels", fix)
            continue
        if facts.stack.torch and not _torch_serves(facts.stack.torch_targets, sm):
            torch_serves = False
            fix = (
                V100_FIX
                if sm == V100
                else f"# in a new environment, a CUDA build that lists sm_{sm}\npip install torch"
            )
            yield Diagnosis(f"torch {facts.stack.torch} has no code for the {name} (sm_{sm})", fix)
            if sm == V100:
                continue  # that fix rebuilds the kernels too
        built = facts.stack.built
        if built is not None and not serves(sm, built, sorted(built)[-1:]):
            targets = ", ".join(f"sm_{x}" for x in built) or "the CPU alone (no nvcc was found)"
            yield Diagnosis(
                f"the kernels were built for {targets}, not for the {name} (sm_{sm})",
                f"{IN_CHECKOUT}\n{GET_CUDA_12}\nmake  # or: {REBUILD}",
            )
    is_unseen = facts.gpus and not facts.stack.gpus and not _is_hidden(facts)
    if is_unseen and torch_serves and facts.stack.stage not in ("torch", "devices"):
        yield _unseen_gpu(facts)


def _torch_serves(targets: list[str], sm: int) -> bool:
    code, ptx = (re.findall(rf"{kind}_(\d+)", " ".join(targets)) for kind in ("sm", "compute"))
    return serves(sm, list(map(int, code)), list(map(int, ptx)))


def _unseen_gpu(facts: Facts) -> Diagnosis:
    """Explain why torch does not see a GPU that nvidia-smi shows."""
    what = f"nvidia-smi shows a {facts.gpus[0].name}, but torch sees no GPU"
    if not facts.stack.cuda:
        return Diagnosis(f"{what}: it was built without CUDA", _torch_fix(facts))
    needed = OLDEST_DRIVER.get(int(facts.stack.cuda.partition(".")[0]), 0)
    driver = int((facts.driver or "0").partition(".")[0])
    if driver < needed:
        fix = f"Have the driver upgraded to {needed} or newer."
        if driver >= OLDEST_DRIVER[12]:
            fix += f" Or take a torch for CUDA 12:\n{V100_FIX}"
        return Diagnosis(
            f"{what}: driver {facts.driver} is too old for CUDA {facts.stack.cuda}", fix
        )
    return Diagnosis(
        what,
        "Check CUDA_VISIBLE_DEVICES, and that the job (--gres=gpu:N) or container was given GPUs.\n"
        "For torch's own reason: python -c 'import torch; torch.cuda.init()'",
    )


def _check_problems(facts: Facts) -> Iterator[Diagnosis]:
    for check in facts.stack.checks:
        if check.fault:
            yield Diagnosis(
                f"the {check.kernel} kernel fails its check ({check.device}, {check.dtype}): "
                f"{check.fault}",
                f"Train with another --attention-kernel; `auto` passes over this one. Or rebuild:\n"
                f"{IN_CHECKOUT}\n{REBUILD}",
            )


def _package_problems(facts: Facts) -> Iterator[Diagnosis]:
    megatron, tested = facts.versions["megatron-core"], TESTED_VERSIONS[-1]
    if (megatron or "").partition("+")[0] not in TESTED_VERSIONS:
        state = f"{megatron} is not the tested {tested}" if megatron else "is not installed"
        yield Diagnosis(f"megatron-core {state}", f"pip install megatron-core=={tested}")
    remove = "pip uninstall apex  # Apex is optional; docs/install.md says how to build NVIDIA's"
    if facts.apex == "unrelated package":
        yield Diagnosis("the installed `apex` is PyPI's web toolkit, not NVIDIA's Apex", remove)
    elif facts.apex == "Python only":
        yield Diagnosis("Apex lacks its CUDA extensions, which Megatron will try to use", remove)


def _notes(facts: Facts) -> Iterator[str]:
    if facts.driver_error:
        yield f"nvidia-smi fails, which is usual only on a node without GPUs: {facts.driver_error}"
    if not _gpus(facts):
        yield "No GPU here, so training runs on the CPU. Run this on a compute node too."
    elif _is_hidden(facts):
        yield "CUDA_VISIBLE_DEVICES hides the GPUs, so training runs on the CPU."
    if any(gpu.sm == V100 for gpu in _gpus(facts)):
        yield "A V100 has no bf16: train with --fp16."
    ports = [link for link in facts.links if link.rdma]
    rates = {port.gbit_per_second for port in ports if port.state == "active"}
    if ports and not rates:
        yield "No InfiniBand or RDMA port is active, so NCCL will use TCP: see `ibstat`."
    elif len(rates) > 1:
        yield "The active RDMA ports differ in rate: name the fast ones in NCCL_IB_HCA."
    if rates and facts.environment.get("NCCL_IB_DISABLE") == "1":
        yield "NCCL_IB_DISABLE=1 keeps NCCL off the active RDMA ports: unset it."

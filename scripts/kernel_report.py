"""Report the CUDA kernels' registers, spills and load widths.

This is `make kernel-report`, and it needs no GPU.
"""

from __future__ import annotations

import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from megatron_ext.cli.output import table

ROOT = Path(__file__).parents[1]
BUILD = runpy.run_path(str(ROOT / "setup.py"))


class Compiled(NamedTuple):
    target: str
    name: str
    registers: int
    local_bytes: int  # stack and spills
    ptx: str

    @property
    def widest_load(self) -> int:
        loads = re.findall(r"ld\.global\.nc\.(?:v(\d)\.)?[a-z](\d+)", self.ptx)
        return max(int(lanes or 1) * int(bits) // 8 for lanes, bits in loads)


def compile_kernels(nvcc: str, folder: Path) -> list[Compiled]:
    command = [nvcc, *BUILD["nvcc_flags"](nvcc), "--resource-usage", "--Werror=all-warnings"]
    command += ["--keep", f"--keep-dir={folder}", "-c", BUILD["CUDA_SOURCE"]]
    build = subprocess.run(
        [*command, "-o", folder / "launch.o"], cwd=ROOT, capture_output=True, text=True
    )
    if build.returncode:
        raise RuntimeError(build.stdout + build.stderr)
    ptx: dict[tuple[str, str], str] = {}
    for text in (path.read_text() for path in folder.glob("*.ptx")):
        (target,) = re.findall(r"^\.target (sm_\d+)", text, re.MULTILINE)
        ptx |= {(target, body.partition("(")[0].strip()): body for body in text.split(".entry")[1:]}
    kernels = []
    for usage in (build.stdout + build.stderr).split("Compiling entry function ")[1:]:
        name, target = re.findall(r"'(\w+)' for '(sm_\d+)'", usage)[0]
        local = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+)", usage)[0]
        registers = int(re.findall(r"Used (\d+) registers", usage)[0])
        kernels.append(Compiled(target, name, registers, sum(map(int, local)), ptx[target, name]))
    return kernels


def main() -> int:
    cuda12 = ROOT / os.environ.get("CUDA12_HOME", ".tools/cuda12") / "bin" / "nvcc"
    nvcc = str(cuda12) if cuda12.exists() else BUILD["find_nvcc"]()
    if nvcc is None:
        print("error: there is no nvcc: set CUDA_HOME or CUDA12_HOME", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        kernels = compile_kernels(nvcc, Path(folder))
    rows = [["target", "kernels", "registers", "spilled bytes", "load bytes"]]
    for target in sorted({kernel.target for kernel in kernels}):
        own = [kernel for kernel in kernels if kernel.target == target]
        registers = sorted(kernel.registers for kernel in own)
        spilled, load = sum(k.local_bytes for k in own), min(k.widest_load for k in own)
        rows.append(
            [target, str(len(own)), f"{registers[0]} to {registers[-1]}", str(spilled), str(load)]
        )
    print(table(rows))
    if rows[1][0] != "sm_70":
        print("This nvcc cannot compile for sm_70: set CUDA12_HOME to a CUDA 12 toolkit.")
    return any(kernel.local_bytes or kernel.widest_load < 16 for kernel in kernels)


if __name__ == "__main__":
    sys.exit(main())

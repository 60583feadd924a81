"""Build the kernels: always for the CPU, and for CUDA whenever nvcc is found.

They bind through pybind11 alone, so the build needs no torch and serves every version of it.
"""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CUDA_ARCHITECTURES = (70, 80, 90)
CUDA_SOURCE = "csrc/cuda/launch.cu"

# Only these files get these flags: the processor is asked at run time which of them it can run.
CPU_KERNELS = {"csrc/cpu/portable.cpp": list[str]()}
if platform.machine() == "x86_64":
    CPU_KERNELS["csrc/cpu/avx2.cpp"] = ["-mavx2", "-mfma", "-mf16c"]
    # GCC 12 warns about the deliberately undefined values in its own AVX-512 headers.
    CPU_KERNELS["csrc/cpu/avx512.cpp"] = ["-mavx512f", "-mfma", "-Wno-maybe-uninitialized"]


def find_nvcc() -> str | None:
    """Find nvcc: in CUDA_HOME if that is set, and else on PATH or in the usual place."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which(Path(home).absolute() / "bin" / "nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def nvcc_flags(nvcc: str) -> list[str]:
    """List nvcc's flags: machine code for each target that it knows, and PTX for newer GPUs."""
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    targets = [target for target in CUDA_ARCHITECTURES if f"sm_{target}" in known]
    if not targets:
        raise CompileError(f"{nvcc} knows none of {CUDA_ARCHITECTURES}: set CUDA_HOME to CUDA 12")
    return [
        *("-O3", "-std=c++17", "-Icsrc", "-Wno-deprecated-gpu-targets", "--threads=0"),
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        *(f"-gencode=arch=compute_{target},code=sm_{target}" for target in targets),
        f"-gencode=arch=compute_{targets[-1]},code=compute_{targets[-1]}",
    ]


def cuda_library_dirs(nvcc: str) -> list[str]:
    """Ask nvcc where its libraries are, since every way of installing CUDA has its own layout."""
    steps = subprocess.check_output(
        [nvcc, "--dryrun", "-c", CUDA_SOURCE], stderr=subprocess.STDOUT, text=True
    )
    flags = shlex.split(" ".join(re.findall(r"^#\$ LIBRARIES=(.*)$", steps, re.MULTILINE)))
    return [flag.removeprefix("-L") for flag in flags if flag.startswith("-L")]


class BuildKernels(build_ext):
    """Compiles the sources that need their own flags or compiler, then links as usual."""

    def build_extension(self, extension: Extension) -> None:
        if extension.name.endswith("._cuda"):
            self.add_cuda_kernels(extension)
        else:
            self.add_cpu_kernels(extension)
        self.force = True  # timestamps cannot tell that another nvcc was chosen
        super().build_extension(extension)

    def add_cpu_kernels(self, extension: Extension) -> None:
        for source, flags in CPU_KERNELS.items():
            extension.extra_objects += self.compiler.compile(
                [source],
                output_dir=self.build_temp,
                include_dirs=["csrc"],
                extra_postargs=[*extension.extra_compile_args, *flags],
            )

    def add_cuda_kernels(self, extension: Extension) -> None:
        nvcc = find_nvcc()
        assert nvcc is not None
        target = Path(self.build_temp, CUDA_SOURCE).with_suffix(".o")
        target.parent.mkdir(parents=True, exist_ok=True)
        if subprocess.call([nvcc, *nvcc_flags(nvcc), "-c", CUDA_SOURCE, "-o", target]):
            raise CompileError(
                f"{nvcc} failed, as shown above. Set CUDA_HOME to a working CUDA 12 or newer, "
                "or to a folder without nvcc to build the CPU kernels alone."
            )
        extension.extra_objects.append(str(target))
        extension.library_dirs += cuda_library_dirs(nvcc)


def extensions() -> list[Extension]:
    common = {"include_dirs": ["csrc"], "cxx_std": 17}
    cpu = Pybind11Extension(
        "megatron_ext.ops._cpu",
        ["csrc/cpu/module.cpp"],
        extra_compile_args=["-O3", "-fopenmp"],
        extra_link_args=["-fopenmp"],
        **common,
    )
    # The runtime is linked in and hidden, so it need not be the version that torch brings.
    cuda = Pybind11Extension(
        "megatron_ext.ops._cuda",
        ["csrc/cuda/module.cpp"],
        libraries=["cudart_static", "dl", "rt", "pthread"],
        extra_link_args=["-Wl,--exclude-libs,ALL"],
        **common,
    )
    return [cuda, cpu] if find_nvcc() else [cpu]


if __name__ == "__main__":
    setup(
        packages=[
            *find_packages(include=["megatron_ext", "megatron_ext.*"]),
            "megatron_ext.patches",
            *(f"megatron_ext.patches.{name}" for name in find_packages("patches")),
        ],
        package_dir={"megatron_ext": "megatron_ext", "megatron_ext.patches": "patches"},
        package_data={"megatron_ext": ["py.typed"]},
        ext_modules=extensions(),
        cmdclass={"build_ext": BuildKernels},
    )

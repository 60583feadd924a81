"""Gather facts about this machine, without judging them."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from megatron_ext import __version__
from megatron_ext.doctor.facts import Apex, DetectedGpu, Facts, NetworkLink
from megatron_ext.doctor.probe import probe

PACKAGES = ("torch", "megatron-core", "numpy", "triton")
VARIABLES = ("CUDA_", "NCCL_", "GLOO_")


class NoAnswerError(Exception):
    """A tool is installed, but failed."""


def gather() -> Facts:
    versions: dict[str, str | None] = {"megatron-ext": __version__}
    versions["Python"] = platform.python_version()
    versions |= {name: _version(name) for name in PACKAGES} | {"nvcc": _nvcc()}
    facts = Facts(
        versions,
        probe(),
        cores=len(os.sched_getaffinity(0)),
        apex=find_apex(),
        slurm=_slurm(),
        slurm_job=os.environ.get("SLURM_JOB_ID"),
        links=find_links(),
        environment={k: v for k, v in sorted(os.environ.items()) if k.startswith(VARIABLES)},
    )
    try:
        facts.gpus, facts.driver = find_gpus()
    except NoAnswerError as error:
        facts.driver_error = str(error)
    return facts


def find_gpus() -> tuple[list[DetectedGpu], str | None]:
    """List the GPUs that nvidia-smi shows, and the driver's version."""
    query, form = "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader,nounits"
    try:
        answer = _ask("nvidia-smi", f"{query},compute_cap", form)
    except NoAnswerError:  # older drivers lack that field
        answer = _ask("nvidia-smi", query, form)
    gpus, driver = [], None
    for name, mib, version, major, minor in re.findall(
        r"^(.+?), ([^,\n]+), ([\d.]+)(?:, (?:(\d+)\.(\d)|.*))?$", answer, re.MULTILINE
    ):
        sm = int(major + minor) if major else 70 if "V100" in name else None
        gpus.append(DetectedGpu(name, sm, round(int(mib) / 1024) if mib.isdigit() else None))
        driver = version
    return gpus, driver


def find_apex() -> Apex:
    """Identify the installed `apex` by its files, since the unrelated package fails to import."""
    spec = importlib.util.find_spec("apex")
    if spec is None or spec.origin is None:  # a bare folder, such as a clone, is no package
        return "absent"
    if not Path(spec.origin).with_name("multi_tensor_apply").is_dir():
        return "unrelated package"
    return "compiled" if importlib.util.find_spec("amp_C") else "Python only"


def find_links(root: Path = Path("/sys/class")) -> list[NetworkLink]:
    links = []
    for folder in sorted(root.glob("net/*")):
        state, mbit = _read(folder / "operstate"), _read(folder / "speed")
        is_idle_and_virtual = state == "down" and not (folder / "device").exists()
        if folder.is_dir() and folder.name != "lo" and not is_idle_and_virtual:
            kind = "IP over InfiniBand" if _read(folder / "type") == "32" else "Ethernet"
            links.append(
                NetworkLink(folder.name, kind, state, int(mbit) / 1e3 if mbit.isdigit() else None)
            )
    for port in sorted(root.glob("infiniband/*/ports/*")):
        rate = re.match(r"[\d.]+", _read(port / "rate"))  # "100 Gb/sec (4X EDR)"
        state = _read(port / "state").rpartition(" ")[2].lower()  # "4: ACTIVE"
        kind = "RDMA over Ethernet" if _read(port / "link_layer") == "Ethernet" else "InfiniBand"
        name = f"{port.parents[1].name}:{port.name}"
        links.append(NetworkLink(name, kind, state, float(rate[0]) if rate else None, rdma=True))
    return links


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # as for the speed of a link that is down
        return "unknown"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _nvcc() -> str | None:
    """Return the version of the nvcc that setup.py would take."""
    home = os.environ.get("CUDA_HOME")
    path = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    try:
        release = re.search(r"release ([\d.]+)", _ask(path, "--version"))
    except NoAnswerError as error:
        return f"fails: {error}"
    return release[1] if release else None


def _slurm() -> str | None:
    sbatch = shutil.which("sbatch")
    if sbatch is None:
        return None
    # Without a configuration file, even --version searches the network for a controller.
    if not os.path.exists(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")):
        return f"{sbatch} (version not asked: no SLURM_CONF or /etc/slurm/slurm.conf)"
    try:
        return _ask("sbatch", "--version")
    except NoAnswerError as error:
        return f"sbatch fails: {error}"


def _ask(*command: str) -> str:
    """Run a tool and return its output, which is empty if it is not installed."""
    if shutil.which(command[0]) is None:
        return ""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswerError(str(error)) from None
    if done.returncode:
        message = " ".join((done.stdout + done.stderr).split())[:300]
        raise NoAnswerError(message or f"exit status {done.returncode}")
    return done.stdout.strip()

"""Load a cluster by its built-in name, or from the user's TOML file."""

from __future__ import annotations

import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ext.planner import hardware
from megatron_ext.planner.hardware import PROFILES, Cluster
from megatron_ext.util.errors import UsageError, did_you_mean
from megatron_ext.util.files import read_text

FORMAT_VERSION = 1
REQUIRED = ("format_version", "gpu", "gpu_memory", "gpus_per_node", "between_nodes")
OPTIONAL = (
    "within_node", "fabric", "congestion", "overlap", "storage", "host_time", "host_memory",
)  # fmt: skip
# Case matters: Gb/s and GB/s differ eightfold.
RATES = {"Gbit/s": 1, "Gb/s": 1, "Gbps": 1, "GB/s": 8, "Mbit/s": 1e-3, "Tbit/s": 1e3}
SIZES = {"GiB": 1, "GB": 1, "MiB": 1 / 1024, "TiB": 1024, "TB": 1024}  # a GPU's "32 GB" are GiB
TIMES = {"ms": 1, "us": 1e-3}


def load_cluster(name_or_path: str | Path) -> Cluster:
    """Return a built-in cluster, or the one that a TOML file describes."""
    if (name := str(name_or_path).lower()) in PROFILES:
        return hardware.profile(name)
    path = Path(name_or_path)
    if not path.is_file():
        raise UsageError(
            f"{str(path)!r} is neither a file nor one of the clusters {', '.join(PROFILES)}"
        )
    text = read_text(path)
    try:
        return _cluster(path.stem, tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = 'a line looks like between_nodes = "135 Gbit/s"'
        raise UsageError(f"{path} is not TOML: {error}; {hint}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _cluster(name: str, entries: dict[str, Any]) -> Cluster:
    _check_keys(entries)
    gpu = hardware.find_gpu(str(entries["gpu"]))
    if "within_node" in entries:
        gpu = replace(gpu, link_gbit=_quantity(entries, "within_node", RATES))
    fabric = str(entries.get("fabric", hardware.usual_fabric(gpu))).lower()
    network = hardware.find_network(fabric, 1)
    network = replace(
        network,
        gbit=_quantity(entries, "between_nodes", RATES),
        congestion=_share(entries, "congestion", 0.0),
        overlap=_share(entries, "overlap", network.overlap),
    )
    per_node = entries["gpus_per_node"]
    if type(per_node) is not int or not 1 <= per_node <= 128:
        raise UsageError(f"gpus_per_node is {per_node!r}, not a whole number from 1 to 128")
    cluster = Cluster(name, gpu, _quantity(entries, "gpu_memory", SIZES), per_node, network)
    if "storage" in entries:
        cluster = replace(cluster, storage_gbit=_quantity(entries, "storage", RATES))
    if "host_memory" in entries:
        cluster = replace(cluster, host_memory_gib=_quantity(entries, "host_memory", SIZES))
    if "host_time" in entries:
        cluster = replace(cluster, host_seconds=_quantity(entries, "host_time", TIMES) / 1000)
    return cluster


def _check_keys(entries: dict[str, Any]) -> None:
    version = entries.get("format_version", FORMAT_VERSION)
    if type(version) is not int or version != FORMAT_VERSION:
        raise UsageError(
            f"format_version is {version!r}, and this release reads only {FORMAT_VERSION}, "
            "written without quotes"
        )
    known = REQUIRED + OPTIONAL
    for key in entries:
        if key not in known:
            hint = did_you_mean(key.lower(), known) or f": the keys are {', '.join(known)}"
            raise UsageError(f"unknown key {key!r}{hint}")
    if missing := [key for key in REQUIRED if key not in entries]:
        raise UsageError(f"add {', '.join(missing)}, as in examples/planner/v100-135gbit.toml")


def _quantity(entries: dict[str, Any], key: str, units: dict[str, float]) -> float:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(\S+)\s*", str(entries[key]))
    if not found or found[2] not in units:
        raise UsageError(
            f"{key} is {entries[key]!r}: give a number without commas and one of the units "
            f'{", ".join(units)}, as in "32 {next(iter(units))}"'
        )
    value = float(found[1]) * units[found[2]]
    if not 1e-3 <= value <= 1e6:
        raise UsageError(f"{key} is {entries[key]!r}, not from 0.001 to 1e6 {next(iter(units))}")
    return value


def _share(entries: dict[str, Any], key: str, default: float) -> float:
    value = entries.get(key, default)
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise UsageError(f"{key} is {value!r}, not a number from 0 to 1")
    return value

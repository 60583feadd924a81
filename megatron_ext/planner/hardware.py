"""Describe GPUs, networks and clusters, by data sheets and constants fitted to published runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from megatron_ext.util.errors import UsageError

GIB = 2**30
BYTES_PER_GBIT = 1e9 / 8
USABLE_SHARE = 0.99  # of a GPU's nominal size, which is in GiB whatever the box says
MOST_FITTED_NODES = 64  # of the runs that show congestion; it is not extrapolated past them

# What scripts/fit_planner.py prints. The fields of `Gpu` and `Network` say what each one means.
FITTED = {
    "A100.half_rate_size": 92.3,
    "A100.matmul_share": 0.798,
    "A100.unstated_gbit": 112,
    "H100.matmul_share": 0.797,
    "infiniband.delivered_share": 0.772,
    "infiniband.overlap": 0.657,
    "infiniband.point_to_point_share": 0.973,
    "memory_share": 0.807,
    "omni-path.congestion": 0.444,
    "omni-path.delivered_share": 0.297,
    "omni-path.overlap": 0.178,
    "omni-path.point_to_point_share": 0.786,
    "V100.half_rate_size": 68,
    "V100.matmul_share": 0.629,
}
# Of step time, with each run left out of the fit in turn: the mean, and what nine in ten keep to.
MEAN_ERROR, ERROR_RANGE = 0.076, 0.19
# Measured with this trainer on one H200: its matmuls ran at 780 TFLOP/s, and the host took this
# long to issue one layer's forward and backward pass, whatever the width.
H200_MATMUL_SHARE, HOST_SECONDS = 0.84, 3.2e-3
STORAGE_GBIT = 40  # assumed of a cluster's file system, for all nodes together


@dataclass(frozen=True)
class Gpu:
    name: str
    tflops: float  # the data sheet's, for dense 16-bit matmuls
    fp32_tflops: float
    memory_gb_per_second: float
    link_gbit: float  # all-reduce bus bandwidth inside a node
    has_bf16: bool
    alignment: int  # elements in a weight's row, for matmuls at the full rate
    matmul_share: float  # of the peak, for very large matmuls
    half_rate_size: float  # a matmul with one side this short runs at half that rate
    memory_share: float  # of the memory's bandwidth, for element-wise work
    slowdown: float = 1.0  # measured over predicted compute time, once calibrated

    @property
    def has_fp8(self) -> bool:
        return self.name not in ("V100", "A100")


@dataclass(frozen=True)
class Network:
    name: str
    gbit: float  # all-reduce bus bandwidth that one node gets in a job of two
    congestion: float  # that rate falls as nodes ** -congestion
    point_to_point_share: float  # of that rate, for a pipeline's transfers
    overlap: float  # the share of traffic that hides behind compute, where a framework tries
    adapters: int  # in use on a node

    def gbit_at(self, nodes: int) -> float:
        return self.gbit * (min(max(nodes, 2), MOST_FITTED_NODES) / 2) ** -self.congestion


@dataclass(frozen=True)
class Cluster:
    name: str
    gpu: Gpu
    gpu_memory_gib: float
    gpus_per_node: int
    network: Network
    extra_headroom: float = 0.0  # bytes by which a measured peak exceeded its prediction
    notes: tuple[str, ...] = ()  # how it was calibrated
    host_seconds: float = HOST_SECONDS  # for each layer and micro-batch
    storage_gbit: float = STORAGE_GBIT
    host_memory_gib: float | None = None  # of a node, where it is known

    @property
    def has_gpus(self) -> bool:
        return self.gpu.name != "CPU"

    @property
    def capacity(self) -> float:
        """Count the usable bytes of one GPU's memory."""
        return self.gpu_memory_gib * USABLE_SHARE * GIB

    def with_network(self, gbit: float) -> Cluster:
        """Return the same nodes on a network that delivers `gbit` to each, at any count."""
        return replace(self, network=replace(self.network, gbit=gbit, congestion=0.0))


def find_gpu(name: str, fitted: Mapping[str, float] = FITTED) -> Gpu:
    """Look up the GPU model in `name`, which may be as long as "Tesla V100-SXM2-32GB"."""

    def constants(model: str, sizes_like: str) -> tuple[float, float, float]:
        size = fitted[f"{sizes_like}.half_rate_size"]
        share = H200_MATMUL_SHARE if model == "H200" else fitted[f"{model}.matmul_share"]
        return share, size, fitted["memory_share"]

    # The V100's link rate is measured. The others are 80% of NVLink's rate in one direction.
    gpus = [
        Gpu("V100", 125, 15.7, 900, 990, False, 8, *constants("V100", "V100")),
        Gpu("A100", 312, 19.5, 2039, 1920, True, 64, *constants("A100", "A100")),
        Gpu("H100", 989, 67, 3350, 2880, True, 64, *constants("H100", "A100")),
        Gpu("H200", 989, 67, 4800, 2880, True, 64, *constants("H200", "A100")),
        Gpu("CPU", 0.1, 0.1, 10, 10, True, 1, 0.7, 30, 0.7),  # a guess at one core, for rehearsals
    ]
    for gpu in gpus:
        if gpu.name in name.upper():
            return gpu
    raise UsageError(f"unknown GPU {name!r}: choose from {', '.join(gpu.name for gpu in gpus)}")


def find_network(name: str, nominal_gbit: float, fitted: Mapping[str, float] = FITTED) -> Network:
    """Build a network. omni-path is shared and lacks GPUDirect RDMA; infiniband is a full tree."""
    adapters = {"omni-path": 2, "infiniband": 8}
    if name not in adapters:
        raise UsageError(f"unknown fabric {name!r}: choose from {', '.join(adapters)}")
    return Network(
        name,
        nominal_gbit * fitted[f"{name}.delivered_share"],
        fitted.get(f"{name}.congestion", 0.0),
        fitted[f"{name}.point_to_point_share"],
        fitted[f"{name}.overlap"],
        adapters[name],
    )


def usual_fabric(gpu: Gpu) -> str:
    """Name the fabric that this GPU's published runs had."""
    return "omni-path" if gpu.name == "V100" else "infiniband"


# GPU, its GiB, GPUs a node, nominal Gbit/s a node.
PROFILES = {
    "v100-16gb-x4": ("V100", 16, 4, 400),
    "v100-16gb-x8": ("V100", 16, 8, 400),
    "v100-32gb-x4": ("V100", 32, 4, 400),
    "v100-32gb-x8": ("V100", 32, 8, 400),
    "a100-40gb-x8": ("A100", 40, 8, 1600),
    "a100-80gb-x8": ("A100", 80, 8, 1600),
    "h100-80gb-x8": ("H100", 80, 8, 3200),
    "h200-141gb-x8": ("H200", 141, 8, 3200),
}


def profile(name: str) -> Cluster:
    model, memory, per_node, nominal = PROFILES[name]
    gpu = find_gpu(model)
    return Cluster(name, gpu, memory, per_node, find_network(usual_fabric(gpu), nominal))

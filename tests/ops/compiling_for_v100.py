"""Compile the fusions for a V100 without one, and print what came of it as one JSON object.

The start-up checks run on meta tensors, because autograd needs a driver for `cuda` ones. Each graph
that they trace is then moved to `cuda`. From there on Inductor and Triton do what they do on a
V100, short of loading the result. This patches torch for good, so it needs a process of its own.
"""

import json
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from torch._dynamo import device_interface
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from megatron_ext.patches import quiet_import

quiet_import.apply()
from megatron_ext.config.layout import Layout  # noqa: E402
from megatron_ext.config.presets import PRESETS  # noqa: E402
from megatron_ext.config.run import Run  # noqa: E402
from megatron_ext.training.tuning import fast_paths, layer_inputs  # noqa: E402

GPU = torch.device("cuda", 0)
V100 = SimpleNamespace(
    name="Tesla V100-SXM2-32GB",
    major=7,
    minor=0,
    multi_processor_count=80,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=32 * 2**30,
)
GRAPHS = []  # each with its direction, and the kernels that Triton built for it


def pretend_a_v100():
    """Answer the compilers' questions about the GPU, and keep them from loading a kernel."""
    torch.cuda.get_device_properties = lambda device=None: V100
    device_interface.CudaInterface.get_device_properties = staticmethod(lambda device=None: V100)
    torch.cuda.get_device_capability = lambda device=None: (V100.major, V100.minor)
    torch.cuda.current_device = lambda: 0
    device_interface.caching_worker_device_properties["cuda"] = [V100]
    device_interface.CudaInterface.is_available = staticmethod(lambda: True)
    torch.utils._triton.has_triton.cache_clear()
    driver = triton.backends.backends["nvidia"].driver
    driver.__init__ = lambda self: None
    driver.is_active = staticmethod(lambda: True)
    driver.get_current_target = lambda self: GPUTarget("cuda", 70, 32)
    precompile = CachingAutotuner.precompile
    CachingAutotuner.precompile = lambda self, **options: precompile(self, warm_cache_only=True)
    config.compile_threads, config.force_disable_caches = 1, True
    config.joint_graph_constant_folding = False  # it would drop all the work on meta tensors


def compile_on_the_gpu(graph, inputs, **options):
    """Compile a copy of a graph for `cuda`, and return the graph itself to run on meta tensors."""

    def moved(x):
        if isinstance(x, torch.Tensor):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=GPU)
        return GPU if isinstance(x, torch.device) else x

    nodes = torch.fx.Graph()
    nodes.output(nodes.graph_copy(graph.graph, {}))
    nodes.output_node().meta.update(graph.graph.output_node().meta)
    with detect_fake_mode(inputs):
        inputs = [moved(x) for x in inputs]
        for node in nodes.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
            if "val" in node.meta:
                node.meta["val"] = torch.fx.node.map_aggregate(node.meta["val"], moved)
    GRAPHS.append({"is_backward": bool(options.get("is_backward")), "kernels": []})
    compile_fx.compile_fx_inner(torch.fx.GraphModule(graph, nodes), inputs, **options)
    return torch._functorch.aot_autograd.make_boxed_func(graph.forward)


def compile_and_record(triton_compile, source, **options):
    kernel = triton_compile(source, **options)
    ptx, cubin = kernel.asm["ptx"], kernel.asm["cubin"]
    target = next(line.split()[1] for line in ptx.splitlines() if line.startswith(".target"))
    facts = {"name": kernel.name, "target": target, "shared_bytes": kernel.metadata.shared}
    GRAPHS[-1]["kernels"].append(facts | {"has_machine_code": cubin.startswith(b"\x7fELF")})
    return kernel


def check(preset, path):
    """Run a start-up check as the last of four tensor-parallel ranks, which has the padding."""
    shape, tp = PRESETS[preset].shape(), 4
    layout = Layout(tp, 1, 1, tp=tp, sequence_parallel=True)
    run = Run(shape, PRESETS[preset].seq_length, layout, "fp16", fp32_gradients=True)
    sizes = layer_inputs.LayerInputs(run, torch.device("meta"))
    rank = SimpleNamespace(rank=tp - 1, gather=lambda fault: [fault])
    GRAPHS.clear()
    sound, warnings = fast_paths.check_paths([path], sizes, rank, beat=lambda: None)
    return {"sound": sound, "warnings": warnings, "graphs": list(GRAPHS)}


def main(cases):
    """Each case is `PRESET:PATH`."""
    pretend_a_v100()
    compile_fx.compile_fx = partial(compile_fx.compile_fx, inner_compile=compile_on_the_gpu)
    triton.compile = partial(compile_and_record, triton.compile)
    # Meta tensors have no generator, and no values to compare.
    layer_inputs.seeded = fast_paths.seeded = fast_paths.find_difference = lambda *arguments: None
    results = {case: check(*case.split(":")) for case in cases}
    print(json.dumps({"auto": fast_paths.offered_paths(GPU), **results}))


if __name__ == "__main__":
    main(sys.argv[1:])

"""Count the operators of one layer's forward and backward pass on a simulated V100 and H100.

The simulation changes torch for good, so each GPU gets a process of its own. Views are not counted,
a compiled call counts once, and a layer's size does not change the count.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# Each GPU runs this kernel where the scores do not fit in memory.
KERNELS = {"V100": "tiled", "H100": "triton"}
BLOCK_SIZES = {"prefix": 1, "blocks": 4}
LENGTH, PREFIXES = 32, [9, 20]  # two rows, since one row saves some gathers
SIZES = {"num_layers": 1, "hidden_size": 64, "ffn_hidden_size": 128, "vocab_size": 128}
MODELS = {
    "GPT": ("tiny", {"num_attention_heads": 1}),
    "Llama": ("llama3-8b", {"num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 16}),
}
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def run() -> list[dict[str, Any]]:
    """Count for each GPU, model and mask, without and with the fast paths.

    The result is ready for JSON.
    """
    with ThreadPoolExecutor() as threads:
        return [row for rows in threads.map(_count_in_a_child, KERNELS) for row in rows]


def _count_in_a_child(name: str) -> list[dict[str, Any]]:
    environment = {k: v for k, v in os.environ.items() if k not in LAUNCHER_VARIABLES}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", __name__, name]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(f"counting on the simulated {name} failed:\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])


def _count_here(name: str) -> list[dict[str, Any]]:
    """Simulate the GPU `name` for the rest of this process, and count on it."""
    from megatron_ext.simulation import simulate

    gpu = simulate(name)

    import torch

    from megatron_ext.masks import build_batch
    from megatron_ext.models import build_model
    from megatron_ext.models.layer import use_fast_paths
    from megatron_ext.ops.plan import freeze
    from megatron_ext.training.tuning.fast_paths import offered_paths

    def count(model: Any, block_size: int, paths: list[str]) -> int:
        use_fast_paths(model, frozenset(paths))
        tokens = torch.zeros(len(PREFIXES), LENGTH + 1, dtype=torch.int64)
        spans = freeze(build_batch(tokens, PREFIXES, block_size).spans)
        layer = model.decoder.layers[0]
        shape = (LENGTH, len(PREFIXES), SIZES["hidden_size"])
        x = torch.ones(shape, device=gpu.device, dtype=torch.float16, requires_grad=True)
        angles = model.rotary_pos_emb(LENGTH) if model.position_embedding_type == "rope" else None
        for _ in range(2):  # the first pass also prepares what all layers share
            gpu.operators.clear()
            out, _context = layer(x, attention_mask=spans, rotary_pos_emb=angles)
            torch.autograd.grad(out, [x, *layer.parameters()], out.detach())
        return gpu.operators.total()

    rows, fast_paths = [], list(offered_paths(gpu.device))
    for kind, (preset, heads) in MODELS.items():
        options: dict[str, Any] = {**SIZES, **heads, "attention_kernel": KERNELS[name], "seed": 0}
        model = build_model(preset, params_dtype=torch.float16, **options)
        for mask, block_size in BLOCK_SIZES.items():
            case = {"gpu": name, "kernel": KERNELS[name], "model": kind, "mask": mask}
            plain, fast = (count(model, block_size, paths) for paths in ([], fast_paths))
            rows.append(case | {"plain_operators": plain, "operators": fast})
    return rows


if __name__ == "__main__":
    print(json.dumps(_count_here(sys.argv[1])))

"""Run DeepSpeed on any CPU, without a compiler.

Stock DeepSpeed compiles its shared-memory collectives on first use, where gloo needs no compiler,
and refuses fp16 on processors where torch emulates it. Delete this when both are options.
"""

import torch

from . import require_tested_deepspeed


def apply() -> None:
    import deepspeed

    require_tested_deepspeed()
    if not torch.cuda.is_available():
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.get_accelerator().is_fp16_supported = lambda: True

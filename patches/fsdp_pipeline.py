"""Combine Megatron-FSDP with pipeline parallelism.

Stock Megatron lays its device mesh over the whole world, which is wrong once stages exist. To sum
the gradients of tied embeddings it gathers them whole, and hangs if one rank's shard is empty.
With tensor parallelism it compares each parameter's shape across the world, where stages differ.
Delete this when Megatron-FSDP supports pipelines.
"""

import importlib
from typing import Any

import torch
import torch.distributed as dist

from . import patch


@patch
def apply() -> None:
    from megatron.core.distributed.fsdp import mcore_adapter_v1
    from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer

    mcore_adapter_v1._get_dp_tp_mesh = _mesh_of_this_stage
    make_dtensor = param_and_grad_buffer.make_fsdp_dtensor

    def checked_within_the_stage(*args: Any, run_check: bool = False, **kwargs: Any) -> Any:
        tensor = make_dtensor(*args, **kwargs)
        if run_check:
            param_and_grad_buffer.validate_uneven_dtensor(tensor)
        return tensor

    param_and_grad_buffer.make_fsdp_dtensor = checked_within_the_stage
    # Both stages shard the tied embedding alike, so their shards can be summed as they are. The
    # module is imported by name, since its package exports a function that hides it.
    finalize: Any = importlib.import_module("megatron.core.distributed.finalize_model_grads")
    finalize._full_embedding_grad = lambda grad: None if grad is None else grad._local_tensor
    finalize._copy_embedding_grad_back = lambda grad, summed_in_place: None


def _mesh_of_this_stage(dp_group: Any, tp_group: Any) -> torch.Tensor:
    """Return the global ranks of this pipeline stage as a `[dp, tp]` mesh."""
    dp_ranks = torch.tensor(dist.get_process_group_ranks(dp_group))
    tp_ranks = torch.tensor(dist.get_process_group_ranks(tp_group))
    return dp_ranks[:, None] + tp_ranks[None, :] - dist.get_rank()

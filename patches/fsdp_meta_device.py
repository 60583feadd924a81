"""Let Megatron-FSDP start from the meta device without Transformer Engine.

That is the only start in which a rank never holds its whole part of the model. Stock Megatron
then wants `reset_parameters`, which its own parallel layers lack, and drops the marks that say
how a parameter is split and shared. Values need no resetting here: shards are filled afterwards.
Delete this when the local layers support the meta device.
"""

import torch

from . import patch


@patch
def apply() -> None:
    from megatron.core import tensor_parallel
    from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer

    for layer in ("ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding"):
        getattr(tensor_parallel, layer).reset_parameters = lambda self: None
    param_and_grad_buffer._materialize_meta_tensors = materialize_with_marks


def materialize_with_marks(module: torch.nn.Module, device: torch.device) -> None:
    for name, old in list(module.named_parameters(recurse=False)):
        if old.is_meta:
            new = torch.nn.Parameter(torch.zeros_like(old, device=device), old.requires_grad)
            vars(new).update(vars(old))
            setattr(module, name, new)

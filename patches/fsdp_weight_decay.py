"""Let `--rmsnorm-weight-decay-mult` find its parameters under full sharding.

Stock Megatron hands the optimizer copies of the parameters, without the mark that says which are
the gains of an RMSNorm, so they get no decay. Delete this when Megatron-FSDP copies that mark.
"""

from typing import Any

from . import patch


@patch
def apply() -> None:
    from megatron.core import optimizer

    stock = optimizer._get_param_groups

    def with_marks(model_chunks: list[Any], *args: Any, **kwargs: Any) -> Any:
        for parameter in (each for chunk in model_chunks for each in chunk.parameters()):
            if getattr(getattr(parameter, "orig_param", None), "is_rmsnorm_weight", False):
                parameter.is_rmsnorm_weight = True
        return stock(model_chunks, *args, **kwargs)

    optimizer._get_param_groups = with_marks

"""Spare the embeddings from weight decay under `--embedding-init-method-std`.

Stock Megatron's help promises that, and its optimizer no longer reads the flag. Delete this when
`get_standard_config_overrides` does.
"""

from typing import Any

from . import require_tested_megatron


def apply(is_tied: bool) -> None:
    """Spare them, with the copy that the last pipeline stage has of a tied one."""
    from megatron.core.optimizer import get_standard_config_overrides
    from megatron.core.optimizer.optimizer_config import ParamKey
    from megatron.training import training

    require_tested_megatron()
    names = ("*embedding.*", *(["*output_layer.weight"] if is_tied else []))

    def with_spared_embeddings(config: Any) -> Any:
        return get_standard_config_overrides(config) | {ParamKey(name=names): {"wd_mult": 0.0}}

    training.get_standard_config_overrides = with_spared_embeddings

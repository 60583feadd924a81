"""Megatron GPT models that honour spans."""

from megatron_ext.patches import quiet_import

quiet_import.apply()

from megatron_ext.models.build import build_model  # noqa: E402
from megatron_ext.models.load import load_model, load_tokenizer  # noqa: E402
from megatron_ext.models.save import save_model  # noqa: E402
from megatron_ext.models.spec import layer_spec  # noqa: E402

__all__ = ["build_model", "layer_spec", "load_model", "load_tokenizer", "save_model"]

"""Use a trained model under the mask that it was trained with."""

from megatron_ext.patches import quiet_import

quiet_import.apply()

from megatron_ext.inference.generation import generate  # noqa: E402

__all__ = ["generate"]

"""Import from and export to other model formats: one family to a file."""

from megatron_ext.patches import quiet_import

quiet_import.apply()

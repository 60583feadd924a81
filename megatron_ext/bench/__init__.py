"""Benchmarks of one device. Each compares contenders in one process, as ratios."""

from megatron_ext.patches import quiet_import

quiet_import.apply_to_training()

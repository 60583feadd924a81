"""The training loops: Megatron's own, and one around DeepSpeed."""

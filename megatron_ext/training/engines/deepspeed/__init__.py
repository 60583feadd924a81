"""The DeepSpeed engine. Only this package and its two patches import DeepSpeed."""

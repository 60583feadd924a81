"""The DeepSpeed engine. Nothing outside this package imports DeepSpeed."""

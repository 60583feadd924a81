"""Benchmark one device or, in `cluster`, many. This file does not import torch."""

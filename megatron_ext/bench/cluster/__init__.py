"""Benchmarks of a cluster: its network, scaling, largest model and queue."""

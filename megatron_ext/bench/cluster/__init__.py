"""Benchmark a cluster: its network, its scaling, its largest model and its queue."""

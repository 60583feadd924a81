"""Benchmarks of one device and, in `cluster`, of many. This file imports no torch."""

"""Optimizers, and their state as shards that any layout can resume: one optimizer to a file."""

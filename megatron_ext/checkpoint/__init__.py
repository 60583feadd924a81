"""Checkpoints: their manifest, shards, optimizer state and retention."""

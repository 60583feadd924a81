"""Store and read checkpoints: their manifest, shards and optimizer state, and which are kept."""

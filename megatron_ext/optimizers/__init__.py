"""Each optimizer has a file here, and stores its state as shards that any layout can resume."""

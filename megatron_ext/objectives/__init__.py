"""What a run trains on: one objective to a file."""

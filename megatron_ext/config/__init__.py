"""Model shapes, presets and parallel layouts. Standard library only."""

"""Turning the flags, the data and a checkpoint into the settings of one run."""

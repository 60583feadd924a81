"""This package prepares a corpus from text files, and reads it as samples for training."""

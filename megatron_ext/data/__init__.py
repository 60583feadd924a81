"""Preparing a corpus, and the dataset that training reads from it."""

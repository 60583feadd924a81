"""Telling a healthy run from one that diverges, and finding the way back."""

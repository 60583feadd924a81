"""Import from and export to other model formats: one family to a file."""

"""Hold the small utilities that every layer shares."""

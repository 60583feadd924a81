"""The job's processes: joining them, watching them, and failing together."""

"""What a run tells its user: the summary, the console and the metrics."""

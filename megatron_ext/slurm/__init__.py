"""Start, supervise and requeue ranks under Slurm."""

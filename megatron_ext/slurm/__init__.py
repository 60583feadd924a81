"""Starting, supervising and requeueing ranks under Slurm."""

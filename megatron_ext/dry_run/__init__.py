"""`sagpt launch --dry-run`: one rank of each pipeline stage runs the trainer on a hollow GPU."""

"""One open job: its ranks, its steps, its transfers and its checkpoints."""

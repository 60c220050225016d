"""A worker process: its rounds, its logs and its checkpoints."""

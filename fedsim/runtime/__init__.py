"""Running a simulation: processes, rounds, checkpoints and progress."""

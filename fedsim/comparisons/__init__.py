"""From run folders to tables. `fedsim compare` runs it, without torch."""

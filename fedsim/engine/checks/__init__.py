"""The checks before a run: engines and precisions, held against the untouched module."""

"""Digests of the user's code, which tell runs apart as their settings do. Nothing here imports torch."""

"""Scoring models on the test and validation sets. Workers share the work."""

"""Choosing the engine, the precision and the way to run a wave, by checks and timings that are cached."""

"""A run's folder and its formats. Workers write it, and anyone can read it without torch."""

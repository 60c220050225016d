"""Data sets, read once into arrays that workers map, and their partitions over the clients."""

"""The tuned engine's kernels for a CPU: loops over fp32 vectors, which Numba compiles for the machine."""

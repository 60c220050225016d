"""A stand-in for the CUDA driver, for running the GPU tests without a GPU. See README.md."""

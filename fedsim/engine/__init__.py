"""Local steps: batches, gradients, the optimizer and CUDA graphs. Workers run them."""

"""Small tools that know nothing of federated learning. Only `tensors` and `stopwatch` import torch."""

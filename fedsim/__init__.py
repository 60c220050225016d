"""A simulator for federated learning and local-update SGD."""

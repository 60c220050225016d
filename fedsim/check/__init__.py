"""`fedsim check`: the contract that every algorithm should pass."""

"""`fedsim doctor`: whether this machine's GPUs, and the links between them, can be trusted."""

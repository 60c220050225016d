"""The parent's side of a run. It imports no torch, except under torchrun, where there is no parent."""

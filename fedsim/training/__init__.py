"""Local training: which samples a client sees, and the steps that it takes on them."""

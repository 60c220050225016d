"""The tensors of the server and of the clients, and who owns each. Workers and `fedsim.optim` hold them."""

"""The way from `send` to `update`: the stages, and the sum over the workers. Workers run it."""

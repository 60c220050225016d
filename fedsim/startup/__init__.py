"""From an experiment to a model, an engine and a wave size. The preflight and each worker run it."""

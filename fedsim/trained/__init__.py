"""Using the model that a run has trained."""

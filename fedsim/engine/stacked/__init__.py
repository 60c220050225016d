"""The tuned engine's means of running one module for many clients at once."""

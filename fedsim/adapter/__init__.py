"""Calling a user's module as it is written: its modes, devices, outputs and hidden state."""

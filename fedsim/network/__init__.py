"""The simulated network and clock. Nothing here sleeps or reads the host's clock."""

"""The simulated network and clock. Nothing here sleeps, and nothing here changes the maths."""

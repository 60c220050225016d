"""The maths of a run and its placement, as plain NumPy data. The parent makes it, and workers read it."""

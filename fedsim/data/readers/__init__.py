"""One module for each form that data comes in. The parent runs them, once for a run."""

"""One file for each algorithm. A file dropped in here is found by its name."""

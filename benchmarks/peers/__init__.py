"""The simulators that fedsim is timed against. Each runs as `python -m peers.NAME FOLDER`."""

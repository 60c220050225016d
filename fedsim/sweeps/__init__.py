"""Many runs from one command. Nothing here imports torch: every run is forked from one server that has."""

"""What must be set before torch is loaded. The fork server imports this first."""

import os

# Idle OpenMP threads spin for milliseconds by default, which slows a run fifty-fold on a busy machine.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

"""The algorithms that the slowest tests run. FEDSIM_EVERY_PAIR=1 runs all, which takes some minutes more."""

import os

from fedsim.settings import algorithms

EVERY_PAIR = bool(os.environ.get("FEDSIM_EVERY_PAIR"))


def all_or(*names):
    return algorithms.shipped() if EVERY_PAIR else list(names)

"""The clients of a check. Nothing here imports torch, so bad flags are refused at once."""

from collections.abc import Mapping
from typing import Any

from fedsim.needs import hooks_of
from fedsim.settings import algorithms

SIZES = (28, 36, 44, 60)
"""Each client's samples."""
CLIENTS = len(SIZES)


def with_clients(given: Mapping[str, Any]) -> dict[str, Any]:
    """All take part in every round, unless the algorithm chooses its cohort and so needs a choice."""
    algorithm: type = algorithms.find(given["algo"])[1]
    chooses = "select" in hooks_of(algorithm)
    return {**given, "clients": CLIENTS, "cohort": CLIENTS - 1 if chooses else CLIENTS}

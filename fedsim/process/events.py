"""What workers tell the one process that prints."""

import os
import socket
from dataclasses import dataclass
from typing import Any, Literal

Trouble = Literal["outside", "freeze", "collective", "code", "final"]
"""The kind of a failure, from which the advice follows.

outside: a killed process, a full disk, too little memory. freeze: one worker made no progress.
collective: the workers could not reach each other. code: an exception. final: a resume would end alike.
"""


@dataclass(frozen=True)
class Started:
    """The workers are ready, and the logs have been put back to the round from which they go on."""

    workers: list[dict[str, Any]]
    stateless: bool
    engine: str
    precision: str
    wave: int
    round: int
    samples: int


@dataclass(frozen=True)
class Note:
    """Something that the user should know, such as why a slower engine is used."""

    text: str


@dataclass(frozen=True)
class Facts:
    """Values to be merged into run.json."""

    values: dict[str, Any]


@dataclass(frozen=True)
class Progress:
    """The rounds and samples so far, and the scores of the first worker's latest wave."""

    round: int
    samples: int
    scores: dict[str, float]
    """The training loss and metrics, by their names without `train_`."""


@dataclass(frozen=True)
class Evaluated:
    """A new row of metrics.csv."""

    row: dict[str, Any]


@dataclass(frozen=True)
class Ended:
    """How a worker's run ended."""

    status: str
    """As in run.json; or `refused` for bad input, or `lost` when the cause is another worker's."""
    round: int = 0
    cause: str = ""
    details: str = ""
    """The traceback."""
    trouble: Trouble = "outside"


Event = Started | Note | Facts | Progress | Evaluated | Ended


def describe_worker(rank: int, device: str, clients: list[int]) -> dict[str, Any]:
    return {
        "rank": rank,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "device": device,
        "clients": clients,
    }

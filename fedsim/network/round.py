"""What a round tells the clock."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

Mode = Literal[
    "blocking", "overlapped", "lockstep", "gossip", "groups", "streaming", "first-come", "asynchronous"
]
TIMED_MODES = ("first-come", "asynchronous")
"""Here the clock has decided whose messages count, so the round comes with its times."""


class Groups(NamedTuple):
    """Clients that exchange with their group, and groups that exchange with the server."""

    of: np.ndarray
    """The group of each client of the round."""
    count: int  # type: ignore[assignment]
    up: int
    """Bytes that each group sends to the server at the end of this round; 0 if none do."""
    down: int


class Fragment(NamedTuple):
    """An exchange that runs behind the local steps."""

    sent: int
    """After this many of the round's steps."""
    needed: int
    """Clients wait for it after this many, which may lie in a later round."""
    up: int
    down: int


class Trip(NamedTuple):
    """One client's download, steps and upload, in simulated seconds."""

    client: int
    asked: float
    start: float
    finish: float
    arrived: float
    staleness: int = 0
    """The server's steps between the download and the step that uses the message."""


class Timing(NamedTuple):
    """How a round went whose clients the clock chose."""

    end: float
    downloads: int
    """How many clients were sent the model."""
    used: tuple[Trip, ...]
    late: tuple[Trip, ...] = ()
    """As they would have gone, had the round not ended first."""


@dataclass(frozen=True)
class Round:
    """All that the clock needs to know of a round. Only `timing` depends on the network."""

    number: int
    """From 1."""
    clients: np.ndarray
    """The ids of the clients whose messages count; may be empty."""
    steps: np.ndarray
    """The local steps of each of them."""
    up: int
    """Bytes that one client sends in one exchange."""
    down: int
    """Bytes that one client receives in one exchange."""
    mode: Mode = "blocking"
    """A lockstep round has an exchange after every step; most others have one at their end."""
    summable: bool = True
    """Whether messages can be added up in transit. If not, a ring must pass each one all the way round."""
    polled: int = 0
    """So many clients first download the model and report one number. Those that train are among them."""
    edges: np.ndarray | None = None
    """Under gossip: [message, 2] its sender and its receiver. Each has `up` bytes."""
    groups: Groups | None = None
    fragments: tuple[Fragment, ...] = ()
    """Under streaming, these take the place of `up` and `down`."""
    timing: Timing | None = None

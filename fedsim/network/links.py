"""How long messages take."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np


class Queue:
    """One direction of the server's link. It serves messages in the order in which they are begun."""

    def __init__(self, bytes_per_second: float) -> None:
        self._rate = bytes_per_second
        self._free = 0.0

    def passed(self, begun: float, size: int) -> float:
        """When this message is through, however fast the client's own link is."""
        self._free = max(self._free, begun) + size / self._rate
        return self._free


@dataclass(frozen=True)
class Links:
    """Each client's connection, in bytes a second and one-way seconds."""

    up: np.ndarray
    down: np.ndarray
    latency: np.ndarray
    is_ring: bool
    server: float = math.inf
    """What all clients share at the server, in each direction."""

    @cached_property
    def are_alike(self) -> bool:
        """Whether a message takes the same time for every client, whatever the others do."""
        return self.server == math.inf and not any(map(np.ptp, (self.up, self.down, self.latency)))

    def downloaded(self, client: int, begun: float, size: int, queue: Queue) -> float:
        return self._delivered(client, begun + size / self.down[client], queue.passed(begun, size))

    def uploaded(self, client: int, begun: float, size: int, queue: Queue) -> float:
        return self._delivered(client, begun + size / self.up[client], queue.passed(begun, size))

    def _delivered(self, client: int, over_link: float, through_queue: float) -> float:
        return float(max(over_link, through_queue) + self.latency[client])

    def exchange(self, clients: np.ndarray, up: int, down: int, summable: bool) -> float:
        """The seconds from when these clients all begin to send, until they all have the mean."""
        if not up and not down:
            return 0.0
        count = len(clients)
        latency = float(self.latency[clients].max())
        up_rate = float(self.up[clients].min())
        down_rate = float(self.down[clients].min())
        if self.is_ring:
            # At each hop every client both sends and receives, so the slowest direction sets the pace.
            rate = min(up_rate, down_rate)
            if summable:
                return (count - 1) * (2 * latency + (up + down) / count / rate)
            return (count - 1) * (latency + up / rate)
        up_rate = min(up_rate, self.server / count)
        down_rate = min(down_rate, self.server / count)
        # With equal rates, this is (up + down) / rate to the last bit.
        return 2 * latency + (up + down * (up_rate / down_rate)) / up_rate

    def delay(self, clients: np.ndarray, summable: bool) -> float:
        """The part of an exchange that is latency, during which the links are free for another."""
        hops = 2
        if self.is_ring:
            hops = (len(clients) - 1) * (2 if summable else 1)
        return hops * float(self.latency[clients].max())

    def along(self, edges: np.ndarray, size: int) -> np.ndarray:
        """The seconds of each [sender, receiver] message. A client's messages share its link."""
        senders, receivers = edges.T
        sending = np.bincount(senders)[senders] * size / self.up[senders]
        receiving = np.bincount(receivers)[receivers] * size / self.down[receivers]
        return np.maximum(sending, receiving) + self.latency[edges].max(axis=1, initial=0)

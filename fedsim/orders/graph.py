"""The graphs that clients gossip on, and the weight that each gives to what it hears."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsim.errors import BadInput, require
from fedsim.orders.edge_list import Edge, read_edges
from fedsim.util.names import choose

GRAPHS = ("ring", "torus", "exponential", "one-peer", "complete")
_SHORTEST_SIDE = 3


class MixingMatrix(NamedTuple):
    """The entries of one round's mixing matrix W that are not 0, sorted by receiver and then by sender.

    Every client also hears itself.
    """

    senders: np.ndarray
    receivers: np.ndarray
    weights: np.ndarray

    @property
    def edges(self) -> np.ndarray:
        """[edge, 2] the sender and the receiver of each message that travels."""
        return np.stack([self.senders, self.receivers], axis=1)[self.senders != self.receivers]


def spelled(graph: str) -> str:
    """A built-in graph's name, or the path of a file that holds from any folder."""
    is_file = graph not in GRAPHS and (os.path.isfile(graph) or Path(graph).suffix or os.sep in graph)
    return os.path.abspath(os.path.expanduser(graph)) if is_file else choose("graph", graph, GRAPHS)


def mixings(graph: str, clients: int, push: bool) -> list[MixingMatrix]:
    """The matrices that rounds take in turn. Their columns add up to 1, and without `push` their rows too."""
    graph = spelled(graph)
    if graph in GRAPHS:
        # In each of these, all clients send to equally many and hear as many.
        return [_equal_split(edges, clients) for edges in _built_in(graph, clients)]
    edges = read_edges(Path(graph), clients)
    _require_connected(edges, clients, graph)
    if push:
        return [_equal_split(edges, clients)]
    for sender, receiver in sorted(edges):
        require(
            (receiver, sender) in edges,
            f"--graph {graph} has {sender} -> {receiver} but no edge back, so a plain mean of neighbours "
            "would favour some clients; use --algo sgp, which corrects for that",
        )
    return [_metropolis(edges, clients)]


def _built_in(name: str, clients: int) -> list[set[Edge]]:
    if name == "torus":
        return [_torus(clients)]
    powers = [2**exponent for exponent in range((clients - 1).bit_length())]
    if name == "one-peer":
        return [_circulant([power], clients) for power in powers or [0]]
    offsets = {"ring": [1, -1], "exponential": powers, "complete": range(1, clients)}[name]
    return [_circulant(offsets, clients)]


def _circulant(offsets: Iterable[int], clients: int) -> set[Edge]:
    """Each client sends to those that are so many places after it."""
    return {
        (client, (client + offset) % clients)
        for offset in offsets
        if offset % clients
        for client in range(clients)
    }


def _torus(clients: int) -> set[Edge]:
    """The grid that is nearest to a square, filled row by row."""
    height = max(side for side in range(1, math.isqrt(clients) + 1) if clients % side == 0)
    require(
        height >= _SHORTEST_SIDE,
        f"--graph torus needs a grid with both sides at least {_SHORTEST_SIDE}, as 9, 12 or 16 clients make, "
        f"and {clients} make none",
    )
    width = clients // height
    edges = _circulant([width, -width], clients)
    for client in range(clients):
        row, column = divmod(client, width)
        edges |= {(client, row * width + (column + step) % width) for step in (1, -1)}
    return edges


def _with_own_edges(edges: set[Edge], clients: int) -> tuple[np.ndarray, np.ndarray]:
    pairs = np.array([*edges, *((client, client) for client in range(clients))])
    senders, receivers = pairs[np.lexsort(pairs.T)].T
    return senders, receivers


def _equal_split(edges: set[Edge], clients: int) -> MixingMatrix:
    """A client splits its message equally between itself and those that it sends to."""
    senders, receivers = _with_own_edges(edges, clients)
    return MixingMatrix(senders, receivers, 1 / np.bincount(senders)[senders])


def _metropolis(edges: set[Edge], clients: int) -> MixingMatrix:
    """An edge weighs 1 / (1 + the larger degree at its ends), and a client keeps what is left of 1."""
    senders, receivers = _with_own_edges(edges, clients)
    heard = np.bincount(receivers)
    is_own = senders == receivers
    weights = np.where(is_own, 0, 1 / np.maximum(heard[senders], heard[receivers]))
    weights[is_own] = 1 - np.bincount(receivers, weights)
    return MixingMatrix(senders, receivers, weights)


def _require_connected(edges: set[Edge], clients: int, graph: str) -> None:
    problem = f"--graph {graph} is not connected, so its {clients} clients would never agree"
    unreached = set(range(clients)) - _reached_from_first(edges)
    if unreached:
        raise BadInput(f"{problem}: nothing that client 0 sends reaches client {min(unreached)}")
    backwards = {(receiver, sender) for sender, receiver in edges}
    unheard = set(range(clients)) - _reached_from_first(backwards)
    if unheard:
        raise BadInput(f"{problem}: nothing that client {min(unheard)} sends reaches client 0")


def _reached_from_first(edges: set[Edge]) -> set[int]:
    receivers_of = defaultdict(set)
    for sender, receiver in edges:
        receivers_of[sender].add(receiver)
    reached = {0}
    waiting = [0]
    while waiting:
        new = receivers_of[waiting.pop()] - reached
        reached |= new
        waiting += new
    return reached

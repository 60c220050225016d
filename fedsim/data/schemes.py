"""The rules of the partitions, each named as on the command line.

A rule takes the samples' labels, the number of clients, the number after the colon and a random generator.
It returns each sample's client.
"""

import math

import numpy as np
from numpy.random import Generator

from fedsim.data.subsets import rank_in_group, shuffled_by, sorted_by
from fedsim.errors import require


def iid(labels: np.ndarray, clients: int, _: float, rng: Generator) -> np.ndarray:
    return rng.permutation(len(labels)) % clients


def dirichlet(
    labels: np.ndarray, clients: int, alpha: float, rng: Generator, cap: float = math.inf
) -> np.ndarray:
    owners = np.empty(len(labels), np.int64)
    held = np.zeros(clients, np.int64)
    for rows in _by_class(labels, rng):
        # Drawing over the open clients alone equals drawing over all and renormalising, but cannot give 0/0.
        takers = np.flatnonzero(held < cap)
        counts = _draw_counts(len(rows), len(takers), alpha, rng)
        owners[rows] = np.repeat(takers, counts)
        held[takers] += counts
    return owners


def dirichlet_capped(labels: np.ndarray, clients: int, alpha: float, rng: Generator) -> np.ndarray:
    return dirichlet(labels, clients, alpha, rng, cap=len(labels) / clients)


def labels(labels: np.ndarray, clients: int, number: float, rng: Generator) -> np.ndarray:
    each = int(number)
    classes = int(labels.max()) + 1
    require(each <= classes, f"labels:{each} asks for more classes than the {classes} in the training data")
    require(
        clients * each >= classes,
        f"{clients} clients with {each} classes each cannot cover {classes} classes; use "
        f"labels:{math.ceil(classes / clients)} or --clients {math.ceil(classes / each)}",
    )
    dealt = _deal_classes(clients, each, classes, rng)
    owners = np.empty(len(labels), np.int64)
    for rows, slots in zip(_by_class(labels, rng), _by_class(dealt, rng), strict=True):
        owners[rows] = np.resize(slots // each, len(rows))
    return owners


def shards(labels: np.ndarray, clients: int, number: float, rng: Generator) -> np.ndarray:
    count = clients * int(number)
    require(
        count <= len(labels),
        f"{len(labels):,} samples cannot be cut into {count:,} shards; use fewer shards or --clients",
    )
    owners = np.empty(len(labels), np.int64)
    shard = np.arange(len(labels)) * count // len(labels)
    owners[shuffled_by(labels, rng)] = (rng.permutation(count) % clients)[shard]
    return owners


def dominant(labels: np.ndarray, clients: int, fraction: float, rng: Generator) -> np.ndarray:
    room = np.bincount(np.arange(len(labels)) % clients)
    favourite = _deal_classes(clients, 1, int(labels.max()) + 1, rng)
    owners = np.full(len(labels), -1)
    for label, rows in enumerate(_by_class(labels, rng)):
        takers = np.flatnonzero(favourite == label)
        wishes = np.repeat(takers, np.rint(fraction * room[takers]).astype(np.int64))
        # Taking turns shares a class that runs out evenly among its clients.
        served = wishes[sorted_by(rank_in_group(wishes, rng))][: len(rows)]
        owners[rows[: len(served)]] = served
    rest = np.flatnonzero(owners < 0)
    room -= np.bincount(owners[owners >= 0], minlength=clients)
    slots = rng.permutation(np.repeat(np.arange(clients), room))
    # More of a client's own class would push it past the fraction, so swap those samples away.
    offered = labels[rest]
    for label in np.unique(favourite):
        likes = favourite[slots] == label
        clashes = np.flatnonzero(likes & (offered == label))
        neutral = np.flatnonzero(~likes & (offered != label))
        partners = rng.choice(neutral, min(len(clashes), len(neutral)), replace=False)
        clashes = rng.choice(clashes, len(partners), replace=False)
        slots[clashes], slots[partners] = slots[partners], slots[clashes]
    owners[rest] = slots
    return owners


def quantity(labels: np.ndarray, clients: int, alpha: float, rng: Generator) -> np.ndarray:
    sizes = 1 + _draw_counts(len(labels) - clients, clients, alpha, rng)
    return rng.permutation(np.repeat(np.arange(clients), sizes))


def _by_class(labels: np.ndarray, rng: Generator) -> list[np.ndarray]:
    """Each class's rows, shuffled."""
    return np.split(shuffled_by(labels, rng), np.cumsum(np.bincount(labels))[:-1])


def _draw_counts(total: int, parts: int, alpha: float, rng: Generator) -> np.ndarray:
    """Whole numbers that add up to `total`, each within 1 of its Dirichlet share."""
    # Beyond these bounds the shares no longer change, and the draw would underflow or overflow.
    shares = rng.dirichlet(np.full(parts, np.clip(alpha, 1e-12, 1e18)))
    # A random offset keeps the rounding from favouring the first or the last client.
    cuts = np.minimum(np.cumsum(shares[:-1]) * total + rng.random(), total).astype(np.int64)
    return np.diff(cuts, prepend=0, append=total)


def _deal_classes(clients: int, each: int, classes: int, rng: Generator) -> np.ndarray:
    """`each` different classes for one client after another, every class equally often."""
    # A deck is reshuffled only between clients, or one of them could draw a class twice.
    period = math.lcm(each, classes)
    slots = np.arange(clients * each)
    decks = rng.permuted(np.tile(np.arange(classes), (math.ceil(len(slots) / period), 1)), axis=1)
    return decks[slots // period, slots % classes]

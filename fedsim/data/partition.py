"""Sharing the training samples out among the clients."""

from itertools import pairwise

import numpy as np
from numpy.random import Generator

from fedsim.data import schemes
from fedsim.data.dataset import Split
from fedsim.data.settings import parse_partition
from fedsim.data.subsets import rank_in_group, shuffled_by, sorted_by
from fedsim.errors import BadInput, require
from fedsim.util.seeding import stream

_SKEWED_BY_GROUP = ("dirichlet", "dirichlet-capped", "labels", "shards", "dominant")


def split(spec: str, train: Split, groups: int, clients: int | None, seed: int) -> list[np.ndarray]:
    """Each client's rows of `train`, ascending. They are disjoint, cover the set, and none is empty."""
    kind, number = parse_partition(spec)
    if kind == "natural":
        owners = _natural(train, clients)
    else:
        if clients is None:
            raise BadInput(f"--partition {spec} needs --clients")
        require(
            clients <= len(train),
            f"{clients:,} clients cannot share {len(train):,} training samples; use fewer --clients",
        )
        require(
            groups > 1 or kind not in _SKEWED_BY_GROUP,
            f"--partition {spec} shares out classes, and these samples have nothing like a class; "
            "use iid or quantity, or give each sample a client and use natural",
        )
        # A class without training samples must not count as one of a client's classes.
        labels = (np.cumsum(np.bincount(train.groups, minlength=groups) > 0) - 1)[train.groups]
        rng = stream(seed, "partition")
        rule = getattr(schemes, kind.replace("-", "_"))
        owners = _fill_empty(rule(labels, clients, number, rng), clients, rng)
    rows = sorted_by(owners)
    return [rows[start:end] for start, end in pairwise([0, *np.cumsum(np.bincount(owners)).tolist()])]


def class_counts(parts: list[np.ndarray], labels: np.ndarray, classes: int) -> np.ndarray:
    """How many samples of each class each client holds, as [clients, classes]."""
    owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    cells = owners * classes + labels[np.concatenate(parts)]
    return np.bincount(cells, minlength=len(parts) * classes).reshape(len(parts), classes)


def _natural(train: Split, clients: int | None) -> np.ndarray:
    if train.owners is None:
        raise BadInput(
            "--partition natural needs each training sample's client: --client-column for a table, "
            "a `client` array in a .npz, or (input, label, client) samples from a function"
        )
    own = int(train.owners.max()) + 1
    require(
        clients in (None, own),
        f"the data has {own:,} clients of its own, not {clients}; drop --clients, or choose a --partition",
    )
    return train.owners


def _fill_empty(owners: np.ndarray, clients: int, rng: Generator) -> np.ndarray:
    """Give each empty client one sample, from the clients that hold the most."""
    empty = np.flatnonzero(np.bincount(owners, minlength=clients) == 0)
    if len(empty):
        owners[shuffled_by(rank_in_group(owners, rng), rng)[-len(empty) :]] = rng.permutation(empty)
    return owners

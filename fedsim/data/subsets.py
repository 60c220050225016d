"""Subsets that keep the classes' proportions and are the same in every run."""

import numpy as np

from fedsim.errors import require
from fedsim.util.seeding import stream

TEST_FRACTION = 0.2


def pick(labels: np.ndarray, count: int, purpose: str) -> np.ndarray:
    """The rows of `count` samples, in their original order."""
    return np.sort(_mixed_order(labels, purpose)[:count])


def hold_out(labels: np.ndarray, fraction: float, owners: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows that stay and the rows that are held out. Every class and every client keeps a sample."""
    order = _mixed_order(labels, "held out")
    spare = np.ones(len(order), bool)
    for groups in (labels, owners):
        if groups is not None:
            last_of_each = len(order) - 1 - np.unique(groups[order[::-1]], return_index=True)[1]
            spare[last_of_each] = False
    count = max(1, round(fraction * len(labels)))
    require(
        count <= spare.sum(),
        f"cannot hold out {count} of {len(labels)} training samples and leave one to every class and client; "
        "use a smaller --val-fraction or more data",
    )
    held = np.sort(order[spare][:count])
    return np.setdiff1d(order, held), held


def hold_out_people(
    labels: np.ndarray, fraction: float, owners: np.ndarray | None, people: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `hold_out`, but a fraction of the people is held out, with all their rows."""
    _, first_rows, person = np.unique(people, return_index=True, return_inverse=True)
    clients = None if owners is None else owners[first_rows]
    is_held = np.isin(person, hold_out(labels[first_rows], fraction, clients)[1])
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def test_rows(groups: np.ndarray, owners: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows that stay, and a fifth of each client's rows to test on. Every client keeps a sample."""
    owners = np.zeros(len(groups), np.int64) if owners is None else owners
    order = shuffled_by(groups, stream(0, "test rows"))
    order = order[sorted_by(owners[order])]
    # The rows are in order of client and then of group, so every fifth of them keeps both in proportion.
    period = round(1 / TEST_FRACTION)
    is_held = np.zeros(len(order), bool)
    is_held[order[period // 2 :: period]] = True
    is_held &= np.bincount(owners)[owners] > 1
    require(is_held.any(), "there are too few samples to spare some for testing; give a test set")
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def rank_in_group(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each item's place, from 0, in a random order of its own group."""
    order = shuffled_by(groups, rng)
    sizes = np.bincount(groups)
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks


def shuffled_by(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The rows sorted by group, in random order within each."""
    order = rng.permutation(len(groups))
    return order[sorted_by(groups[order])]


def sorted_by(groups: np.ndarray) -> np.ndarray:
    # NumPy's stable sort is a radix sort for narrow integers, several times faster than for int64.
    return np.argsort(groups.astype(np.min_scalar_type(groups.max(initial=0))), kind="stable")


def _mixed_order(labels: np.ndarray, purpose: str) -> np.ndarray:
    """An order in which every prefix holds the classes in proportion."""
    ranks = rank_in_group(labels, stream(0, purpose))
    return np.argsort((ranks + 0.5) / np.bincount(labels)[labels], kind="stable")

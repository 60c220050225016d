"""Random streams that depend on (seed, purpose, keys) alone, so that placement cannot change them."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Return the generator for one purpose, such as `stream(0, "batches", client, epoch)`."""
    return np.random.default_rng(_sequence(seed, purpose, keys))


def derive(seed: int, purpose: str, *keys: int) -> int:
    """Return a seed for a torch generator, from the same family as `stream`."""
    return int(_sequence(seed, purpose, keys).generate_state(1, np.uint64)[0] >> 1)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make a user's code repeatable: seed Python, NumPy and torch's CPU, and restore them afterwards."""
    import torch

    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _sequence(seed: int, purpose: str, keys: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *keys))

"""Random streams that depend on (seed, purpose, keys) alone, so that placement cannot change them."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Return the generator for one purpose, such as `stream(0, "batches", client, epoch)`."""
    return np.random.default_rng(_sequence(seed, purpose, keys))


def derive(seed: int, purpose: str, *keys: int) -> int:
    """Return a seed for a torch generator, from the same family as `stream`."""
    return int(_sequence(seed, purpose, keys).generate_state(1, np.uint64)[0] >> 1)


def _sequence(seed: int, purpose: str, keys: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *keys))

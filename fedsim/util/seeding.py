"""Random streams that depend on (seed, purpose, keys) alone, so that placement cannot change them."""

import hashlib
import pickle
import random
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

# A sweep reads the user's data in several threads, and they have only one set of global generators.
_GLOBAL_GENERATORS = threading.RLock()


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Return the generator for one purpose, such as `stream(0, "batches", client, epoch)`."""
    return np.random.default_rng(_sequence(seed, purpose, keys))


def secret_stream(secret: str, purpose: str, *keys: int) -> np.random.Generator:
    """As `stream`, but what one such generator draws tells nothing of the secret or of the others."""
    digest = hashlib.sha256(repr((secret, purpose, keys)).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


def derive(seed: int, purpose: str, *keys: int) -> int:
    """Return a seed for a torch generator, from the same family as `stream`."""
    return int(_sequence(seed, purpose, keys).generate_state(1, np.uint64)[0] >> 1)


def seed_everything(seed: int) -> None:
    """Seed each global generator that a user's code may draw from: Python's, NumPy's and torch's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _torch_generators():
        generator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """As `reseeded`, for a user's code that may be the first in its process to touch a GPU."""
    import torch

    if torch.cuda.is_initialized():
        with reseeded(seed):
            yield
        return
    # Torch keeps this seed until CUDA starts, if it ever does.
    torch.cuda.manual_seed_all(seed)
    try:
        with reseeded(seed):
            yield
    finally:
        # The GPUs had no state to put back. `torch.manual_seed` would have given them the CPU's seed.
        torch.cuda.manual_seed_all(torch.initial_seed())


@contextmanager
def reseeded(seed: int) -> Iterator[None]:
    """Make a block repeatable, and leave the global generators as they were."""
    with _GLOBAL_GENERATORS:
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        torch_states = [(generator, generator.get_state()) for generator in _torch_generators()]
        seed_everything(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in torch_states:
                generator.set_state(state)


def host_random_state() -> bytes:
    """Changes whenever something draws from a global generator on the host."""
    import torch

    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


def _torch_generators() -> list["torch.Generator"]:
    import torch

    # The GPUs have none until CUDA has started.
    return [torch.default_generator, *torch.cuda.default_generators]


def _sequence(seed: int, purpose: str, keys: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *keys))

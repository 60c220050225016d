"""Generated images shaped like CIFAR-10, for runs that need no download.

Each class owns a few small motifs. An image is clutter and noise with some motifs of its class, and some of
other classes, stamped at random places, mirrored at random. Finding motifs anywhere suits a convolution and
defeats a linear model, which has only a faint class-wide pattern to go by. Crops and flips keep the label.

Only sums and products of uniform draws are used, so that every machine generates the same bytes.
"""

import numpy as np
from numpy.random import Generator

from fedsim.data.readers.arrays import Arrays, Samples
from fedsim.util.seeding import stream

TRAIN = 10_000
TEST = 2_000
CLASSES = 10
SIDE = 32
MOTIF_SIDE = 8
MOTIFS_PER_CLASS = 3
OWN_STAMPS = 3
FOREIGN_STAMPS = 2
# Amplitudes, in grey levels. The pattern sets the difficulty: at 6, cnn passes 90% within three epochs.
MOTIF = 60
PATTERN = 2.5
CLUTTER = 30
NOISE = 30
_BLOCK = 500


def generate() -> Arrays:
    rng = stream(0, "synthetic")
    motifs = _enlarge(np.sign(_uniform(rng, CLASSES, MOTIFS_PER_CLASS, 3, 4, 4)), MOTIF_SIDE)
    half = np.sign(_uniform(rng, CLASSES, 3, 4, 2))
    patterns = np.concatenate([half, half[..., ::-1]], axis=-1)
    labels = np.concatenate([rng.permutation(count) % CLASSES for count in (TRAIN, TEST)])
    blocks = np.split(labels, len(labels) // _BLOCK)
    images = np.concatenate([_draw(block, motifs, patterns, rng) for block in blocks])
    return Arrays(
        Samples(images[:TRAIN], labels[:TRAIN]),
        Samples(images[TRAIN:], labels[TRAIN:]),
        [str(label) for label in range(CLASSES)],
    )


def _draw(labels: np.ndarray, motifs: np.ndarray, patterns: np.ndarray, rng: Generator) -> np.ndarray:
    count = len(labels)
    images = _enlarge(128 + PATTERN * patterns[labels] + CLUTTER * _uniform(rng, count, 3, 4, 4), SIDE)
    images += NOISE * _uniform(rng, count, 3, SIDE, SIDE)
    windows = np.lib.stride_tricks.sliding_window_view(images, (MOTIF_SIDE,) * 2, (2, 3), writeable=True)
    for stamp in range(OWN_STAMPS + FOREIGN_STAMPS):
        classes = labels if stamp < OWN_STAMPS else rng.integers(CLASSES, size=count)
        chosen = motifs[classes, rng.integers(MOTIFS_PER_CLASS, size=count)]
        chosen = np.where(_uniform(rng, count, 1, 1, 1) < 0, chosen, chosen[..., ::-1])
        top, left = rng.integers(SIDE - MOTIF_SIDE + 1, size=(2, count))
        windows[np.arange(count), :, top, left] += MOTIF * rng.random((count, 1, 1, 1), np.float32) * chosen
    return images.clip(0, 255).astype(np.uint8)


def _uniform(rng: Generator, *shape: int) -> np.ndarray:
    """From -1 to 1."""
    return 2 * rng.random(shape, np.float32) - 1


def _enlarge(images: np.ndarray, side: int) -> np.ndarray:
    factor = side // images.shape[-1]
    return images.repeat(factor, axis=-1).repeat(factor, axis=-2)

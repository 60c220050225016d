"""Cutting streams of tokens into samples for next-token training."""

import numpy as np

from fedsim.data.dataset import IGNORED
from fedsim.data.pieces import Lazy, Rows, extremes
from fedsim.data.readers.arrays import Arrays, Samples
from fedsim.data.readers.tokenizers import id_type
from fedsim.errors import require

CONTEXT = 64
PARTS = 10
"""A skewed split shares out so many stretches of the text, as it would classes."""


def cut(stream: Rows, lengths: list[int], context: int, vocabulary: int, pad_id: int = 0) -> Samples:
    """Blocks that do not overlap, from texts of these lengths that lie end to end in `stream`.

    Every token but a text's first is a target once. A block's owner is the number of its text.
    """
    sizes = np.array(lengths)
    ends = np.cumsum(sizes)
    counts = -(-np.maximum(sizes - 1, 0) // context)
    require(counts.any(), "the training and the test text each need at least two tokens")
    owners = np.repeat(np.arange(len(sizes)), counts)
    place_in_text = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    starts = (ends - sizes)[owners] + place_in_text * context

    def blocks(shift: int, filler: int) -> Lazy:
        def read(rows: np.ndarray) -> np.ndarray:
            places = starts[rows, None] + shift + np.arange(context)
            tokens: np.ndarray = stream[np.minimum(places, len(stream) - 1)].astype(id_type(vocabulary))
            tokens[places >= ends[owners[rows], None]] = filler
            return tokens

        return Lazy(np.arange(len(owners)), read)

    parts = np.arange(len(owners)) * PARTS // len(owners)
    return Samples(blocks(0, pad_id), blocks(1, IGNORED), owners, groups=parts)


def language(train: Samples, test: Samples, vocabulary: int, preprocessing: dict[str, object]) -> Arrays:
    return Arrays(
        train,
        test,
        class_names=[],
        task="language",
        outputs=vocabulary,
        group_names=[f"part {part + 1}" for part in range(PARTS)],
        vocabulary=vocabulary,
        preprocessing=preprocessing | {"context": train.inputs.shape[1]},
    )


def from_ids(train: Rows, test: Rows, context: int | None) -> Arrays:
    """A data set from two streams that are tokenised already."""
    highest = 0
    for name, stream in (("training", train), ("test", test)):
        require(len(stream) > 1, f"the {name} text needs at least two tokens")
        require(stream.dtype.kind in "iu", f"the {name} tokens are {stream.dtype.name}, not whole numbers")
        low, high = extremes(stream)
        require(low >= 0 and high < 2**31, f"the {name} tokens run from {low} to {high}; these are no ids")
        highest = max(highest, high)
    both = [cut(stream, [len(stream)], context or CONTEXT, highest + 1) for stream in (train, test)]
    train_blocks, test_blocks = (Samples(each.inputs, each.labels, groups=each.groups) for each in both)
    return language(train_blocks, test_blocks, highest + 1, {})

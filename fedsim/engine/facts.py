"""What trying a model showed. It travels between processes, and needs no torch to be read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelFacts:
    channels_last: bool
    """It runs on channels-last images."""
    ignores_filler: bool
    """No sample affects another, so a short batch may be filled up."""
    mixes_only_in_batch_norm: bool
    """Samples do affect each other, but only through BatchNorm, where the tuned engine leaves filler out."""
    changes_buffers: bool
    smallest_batch: int
    """2 where a layer, such as BatchNorm on vectors, refuses a lone sample."""
    unused: list[slice]
    """The weights that got no gradient."""
    sample_bytes: int
    """The activations that one sample leaves for the backward pass."""
    frozen_bytes: int = 0
    """The weights that are not trained, which all of a worker's clients share."""

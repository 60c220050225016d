"""A prepared data set: a few facts, and the places of the arrays that each process maps."""

import json
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

PLAIN_LABELS = "plain"
"""Stands for labels that are text, or that count from 0 without a gap."""
PAD = 4
"""Pixels of reflection around an augmented image, from which a crop is taken."""
IGNORED = -100
"""The target of a token or a pixel that has none, as in PyTorch."""


@dataclass(frozen=True)
class Split:
    """The training, validation or test samples. It pickles as its place alone."""

    folder: Path
    name: str
    extras: tuple[str, ...] = ()
    """The names of the fields beside the input and the target."""

    def fields(self, writable: bool = False) -> dict[str, np.ndarray]:
        """The input "x", the target "y" and any others, mapped from disk with a row for each sample.

        Whole numbers may be narrower than int64. A user's own task may have no "y".
        """
        arrays = {"x": "inputs", "y": "labels"} if self.file("labels").exists() else {"x": "inputs"}
        arrays |= {name: f"field{place}" for place, name in enumerate(self.extras)}
        return {name: self.mapped(array, writable) for name, array in arrays.items()}

    def inputs(self) -> np.ndarray:
        return self.mapped("inputs", writable=True)

    def mapped(self, array: str, writable: bool = False) -> np.ndarray:
        """Writing changes no file, but Linux refuses a writable map that is larger than the memory."""
        return np.load(self.file(array), mmap_mode="c" if writable else "r")

    @cached_property
    def labels(self) -> np.ndarray:
        """All the targets, in memory. Classes are int64, from 0."""
        return np.load(self.file("labels"))

    @cached_property
    def groups(self) -> np.ndarray:
        """What skewed and stratified splits go by: each sample's place in `Dataset.group_names`."""
        return np.load(self.file("groups")) if self.file("groups").exists() else self.labels

    @cached_property
    def owners(self) -> np.ndarray | None:
        """Each sample's client, from 0. Clients without training samples come after those with some."""
        return np.load(self.file("owners")) if self.file("owners").exists() else None

    def file(self, array: str) -> Path:
        return self.folder / f"{self.name}-{array}.npy"

    def __len__(self) -> int:
        return len(self.groups)

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (self.folder, self.name, self.extras)


@dataclass(frozen=True)
class Dataset:
    """The splits of a data set, and what is needed to feed their samples to a model."""

    train: Split
    test: Split
    val: Split | None
    class_names: list[str]
    """Empty for regression and language."""
    input_shape: tuple[int, ...]
    """One sample as the model sees it: (channels, height, width) for images."""
    images: bool
    """Whether inputs are uint8 pixels, channels first. Others are float32 or integers, used as they are."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """The model sees (pixel / 255 - mean) / std, channel by channel."""
    augment: bool
    fingerprint: str
    """Changes when any input, target or owner does. See `identity` for the labels' own values."""
    label_values: tuple[int, ...] | None = None
    """Each class's label as the user gave it, ascending, where labels were whole numbers or one-hot rows."""
    task: str = "classification"
    """The built-in task whose form the targets have, or "custom" if they are as the user gave them."""
    outputs: int = 0
    """How many values a model gives for a sample, token or pixel: classes, targets or the vocabulary."""
    group_names: list[str] = field(default_factory=list)
    """The classes, or for other tasks what stands in for them, such as ranges of a regression target."""
    vocabulary: int | None = None
    """How many different tokens there are, if the inputs are known to be tokens."""
    target_mean: tuple[float, ...] = ()
    target_std: tuple[float, ...] = ()
    """A regression target in the data's own units is y * target_std + target_mean."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """What is needed to prepare new samples alike, as plain JSON."""
    trained_sizes: tuple[int, ...] = ()
    """Where a model that was trained on other data is scored, that data's `class_sizes`."""
    client_names: tuple[str, ...] = ()
    """What a table calls the owners of its training samples, in the order of their numbers."""

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @cached_property
    def class_sizes(self) -> np.ndarray:
        """How many samples of each class the model is trained on."""
        return np.array(self.trained_sizes or np.bincount(self.train.groups, minlength=self.classes))

    @property
    def identity(self) -> dict[str, str]:
        """What run.json says of the samples. Labels matter too: in a wider head, label k is score k."""
        values = self.label_values
        are_plain = values is None or values == tuple(range(self.classes))
        return {"data": self.fingerprint, "labels": PLAIN_LABELS if are_plain else digest(values)}


def is_same_data(identity: dict[str, str], info: dict[str, Any]) -> bool:
    """Whether a run.json names these samples. Those of format 1 say nothing of the labels' values."""
    labels = identity["labels"]
    return info.get("data") == identity["data"] and info.get("labels", labels) == labels


def digest(facts: Any) -> str:
    return f"{zlib.crc32(json.dumps(facts).encode()):08x}"

"""A prepared data set: a few facts, and the places of the arrays that each process maps."""

import json
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

PLAIN_LABELS = "plain"
"""Stands for labels that are text, or that count from 0 without a gap."""
PAD = 4
"""Pixels of reflection around an augmented image, from which a crop is taken."""


@dataclass(frozen=True)
class Split:
    """The training, validation or test samples. It pickles as its place alone."""

    folder: Path
    name: str

    def inputs(self) -> np.ndarray:
        """A row per sample, mapped from disk; writing to it changes no file."""
        return np.load(self.file("inputs"), mmap_mode="c")

    @cached_property
    def labels(self) -> np.ndarray:
        """int64, from 0 to classes - 1."""
        return np.load(self.file("labels"))

    @cached_property
    def owners(self) -> np.ndarray | None:
        """Each sample's client, from 0. Clients without training samples come after those with some."""
        return np.load(self.file("owners")) if self.file("owners").exists() else None

    def file(self, array: str) -> Path:
        return self.folder / f"{self.name}-{array}.npy"

    def __len__(self) -> int:
        return len(self.labels)

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (self.folder, self.name)


@dataclass(frozen=True)
class Dataset:
    """The splits of a data set, and what is needed to feed their samples to a model."""

    train: Split
    test: Split
    val: Split | None
    class_names: list[str]
    input_shape: tuple[int, ...]
    """One sample as the model sees it: (channels, height, width) for images."""
    images: bool
    """Whether inputs are uint8 pixels, channels first. Others are float32 or int64, used as they are."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """The model sees (pixel / 255 - mean) / std, channel by channel."""
    augment: bool
    fingerprint: str
    """Changes when any input, class or owner does. See `identity` for the labels' own values."""
    label_values: tuple[int, ...] | None = None
    """Each class's label as the user gave it, ascending, where labels were whole numbers or one-hot rows."""

    @property
    def classes(self) -> int:
        return len(self.class_names)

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

"""A split of the data, turned into batches on the worker's device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from fedsim.data.dataset import PAD, Dataset, Split
from fedsim.tasks.batch import Batch
from fedsim.tasks.task import Fields
from fedsim.util.tensors import upload

Mislabel = Callable[[np.ndarray], np.ndarray]
_PIECE = 2**22
"""So many values of the targets are mislabelled at a time."""


class Feed(ABC):
    """Gives any samples of one split. Images stay bytes until a batch of them is drawn."""

    def __init__(self, dataset: Dataset, split: Split, device: torch.device, dtype: torch.dtype) -> None:
        self._dataset = dataset
        self._split = split
        self._device = device
        self._dtype = dtype
        self._images = dataset.images
        augment = dataset.augment and split is dataset.train
        self._windows = _windows(*dataset.input_shape[1:]).to(device) if augment else None
        if dataset.images:
            mean = torch.tensor(dataset.mean, dtype=torch.float64)[:, None, None]
            std = torch.tensor(dataset.std, dtype=torch.float64)[:, None, None]
            self._scale = (1 / (255 * std)).to(device, dtype)
            self._offset = (-mean / std).to(device, dtype) if mean.any() else None

    def of(self, split: Split) -> "Feed":
        """A feed of the same kind for another split."""
        return type(self)(self._dataset, split, self._device, self._dtype)

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, samples: np.ndarray) -> Fields:
        """A copy of these samples, without augmentation."""
        return self._converted(self._read(samples))

    def plain(self, samples: np.ndarray) -> Batch:
        """These samples as the batch of one client, without augmentation."""
        return Batch({name: values[None] for name, values in self[samples].items()})

    def spread(self, count: int) -> Fields:
        """So many samples from all over the split, to try a model on."""
        return self[torch.linspace(0, len(self) - 1, count, dtype=torch.float64).long().numpy()]

    def batch(self, sample: Tensor, variant: Tensor, real: Tensor | None) -> Batch:
        """The training batch for [client, width] draws. Within `steps`, they must be the step's own."""
        fields = self._gather(sample.flatten())
        if self._windows is not None:
            fields = _augmented(fields, self._windows.index_select(0, variant.flatten()))
        converted = self._converted(fields).items()
        return Batch({name: torch.unflatten(values, 0, sample.shape) for name, values in converted}, real)

    @abstractmethod
    def steps(self, samples: np.ndarray, most: int) -> Iterator[None]:
        """Yields whenever the next of [step, ...] `samples` are ready for `batch`, even in a CUDA graph.

        `most` is how many a step of that graph may ever draw.
        """

    @abstractmethod
    def targets(self, samples: np.ndarray) -> np.ndarray:
        """The "y" of these samples as it is stored, on the host, after any mislabelling."""

    @abstractmethod
    def mislabel(self, samples: np.ndarray, wrong: Mislabel) -> None:
        """From now on, give these samples the targets that `wrong` makes of their true ones."""

    @abstractmethod
    def _read(self, samples: np.ndarray) -> Fields:
        """A copy of these samples on the device, as they are stored."""

    @abstractmethod
    def _gather(self, samples: Tensor) -> Fields:
        """The same for samples that only the device knows."""

    def _wrong_targets(self, samples: np.ndarray, wrong: Mislabel) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some of the samples at a time, with their new targets."""
        rows = max(1, _PIECE // self._split.fields()["y"][0].size)
        for start in range(0, len(samples), rows):
            piece = samples[start : start + rows]
            yield piece, wrong(self.targets(piece))

    def _converted(self, fields: Fields) -> Fields:
        """Pixels normalised, other fractions in the model's type, and whole numbers as int64."""
        converted = {}
        for name, values in fields.items():
            if name == "x" and self._images:
                converted[name] = self._normalised(values)
            elif values.is_floating_point():
                converted[name] = values.to(self._dtype)
            else:
                converted[name] = values if values.dtype == torch.bool else values.long()
        return converted

    def _normalised(self, inputs: Tensor) -> Tensor:
        if inputs.is_cpu:
            inputs = inputs.to(self._dtype).mul_(self._scale)
            return inputs if self._offset is None else inputs.add_(self._offset)
        # A GPU converts the bytes as it reads them, so this is one pass.
        if self._offset is None:
            return inputs * self._scale
        return torch.addcmul(self._offset, inputs, self._scale)


class ResidentFeed(Feed):
    """Owns the device's copy of the split, from which each step gathers its own batch."""

    def __init__(self, dataset: Dataset, split: Split, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(dataset, split, device, dtype)
        self._on_host = split.fields(writable=True)
        self._stored = {name: torch.from_numpy(values).to(device) for name, values in self._on_host.items()}

    def steps(self, samples: np.ndarray, most: int) -> Iterator[None]:
        return repeat(None, len(samples))

    def targets(self, samples: np.ndarray) -> np.ndarray:
        return self._on_host["y"][samples]

    def mislabel(self, samples: np.ndarray, wrong: Mislabel) -> None:
        for piece, targets in self._wrong_targets(samples, wrong):
            self._on_host["y"][piece] = targets
        self._stored["y"].copy_(torch.from_numpy(self._on_host["y"]))

    def _read(self, samples: np.ndarray) -> Fields:
        return self._gather(upload(samples, self._device))

    def _gather(self, samples: Tensor) -> Fields:
        return {name: values.index_select(0, samples) for name, values in self._stored.items()}


def _augmented(fields: Fields, places: Tensor) -> Fields:
    """Crop and flip the images, and with them any field that has a value for each pixel, such as a mask."""
    sides = fields["x"].shape[2:]
    augmented = dict(fields)
    for name, values in fields.items():
        if values.ndim > 2 and values.shape[-2:] == sides:
            planes = values.view(len(values), -1, sides.numel())
            augmented[name] = planes.gather(2, places[:, None].expand_as(planes)).view(values.shape)
    return augmented


def _windows(height: int, width: int) -> Tensor:
    """For each variant, where each pixel of the augmented image lies in the stored one."""
    padded = np.pad(np.arange(height * width).reshape(height, width), PAD, mode="reflect")
    mirrored = padded[:, ::-1]
    crops = [np.lib.stride_tricks.sliding_window_view(side, (height, width)) for side in (padded, mirrored)]
    return torch.from_numpy(np.stack(crops, 2)).flatten(3).flatten(0, 2)

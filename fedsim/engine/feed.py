"""A split of the data on the worker's device, turned into batches."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedsim.data.dataset import PAD, Dataset, Split
from fedsim.tasks.batch import Batch, take
from fedsim.tasks.task import Fields
from fedsim.util.tensors import upload


class Feed:
    """Owns the device's copy of one split. Images stay bytes until a batch of them is drawn."""

    def __init__(self, dataset: Dataset, split: Split, device: torch.device, dtype: torch.dtype) -> None:
        fields = {"x": split.inputs(), "y": split.labels}
        self._stored = {name: torch.from_numpy(values).to(device) for name, values in fields.items()}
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

    def __len__(self) -> int:
        return len(self._stored["x"])

    def __getitem__(self, samples: np.ndarray) -> Fields:
        """A copy of these samples, without augmentation."""
        return self._converted(take(self._stored, upload(samples, self._device)))

    def plain(self, samples: np.ndarray) -> Batch:
        """These samples as the batch of one client, without augmentation."""
        return Batch({name: values[None] for name, values in self[samples].items()})

    def spread(self, count: int) -> Fields:
        """So many samples from all over the split, to try a model on."""
        return self[torch.linspace(0, len(self) - 1, count, dtype=torch.float64).long().numpy()]

    def batch(self, sample: Tensor, variant: Tensor, real: Tensor | None) -> Batch:
        """The training batch for [client, width] draws."""
        flat = sample.flatten()
        fields = {name: values.index_select(0, flat) for name, values in self._stored.items()}
        if self._windows is not None:
            fields = _augmented(fields, self._windows.index_select(0, variant.flatten()))
        fields = self._converted(fields)
        return Batch({name: values.unflatten(0, sample.shape) for name, values in fields.items()}, real)

    def mislabel(self, samples: np.ndarray, wrong: Callable[[np.ndarray], np.ndarray]) -> None:
        """From now on, give these samples the targets that `wrong` makes of their true ones."""
        targets = self._stored["y"].cpu().numpy().copy()
        targets[samples] = wrong(targets[samples])
        self._stored["y"] = upload(targets, self._device)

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

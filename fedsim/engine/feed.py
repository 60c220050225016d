"""A split of the data on the worker's device, turned into batches."""

import numpy as np
import torch
from torch import Tensor

from fedsim.data.dataset import PAD, Dataset, Split
from fedsim.tasks.task import Batch


class Feed:
    """Owns the device's copy of one split. Images stay bytes until a batch of them is drawn."""

    def __init__(self, dataset: Dataset, split: Split, device: torch.device, dtype: torch.dtype) -> None:
        self.targets = torch.tensor(split.labels, device=device)
        self._stored = torch.from_numpy(split.inputs()).to(device)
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
        return len(self._stored)

    def __getitem__(self, samples: Tensor | slice) -> Tensor:
        """These samples' inputs, without augmentation."""
        return self._convert(self._stored[samples])

    def spread(self, count: int) -> Tensor:
        """So many inputs from all over the split, to try a model on."""
        return self[torch.linspace(0, len(self) - 1, count, dtype=torch.float64).long()]

    def batch(self, sample: Tensor, variant: Tensor, real: Tensor | None) -> Batch:
        """The training batch for [client, width] draws."""
        flat = sample.flatten()
        inputs = self._stored.index_select(0, flat)
        if self._windows is not None:
            places = self._windows.index_select(0, variant.flatten())
            places = places[:, None].expand(-1, inputs.shape[1], -1)
            inputs = inputs.flatten(2).gather(2, places).view(inputs.shape)
        inputs = self._convert(inputs).unflatten(0, sample.shape)
        targets = self.targets.index_select(0, flat).unflatten(0, sample.shape)
        return Batch(inputs, targets, real)

    def _convert(self, inputs: Tensor) -> Tensor:
        if not self._images:
            return inputs.to(self._dtype if inputs.is_floating_point() else inputs.dtype, copy=True)
        if inputs.is_cpu:
            inputs = inputs.to(self._dtype).mul_(self._scale)
            return inputs if self._offset is None else inputs.add_(self._offset)
        # A GPU converts the bytes as it reads them, so this is one pass.
        if self._offset is None:
            return inputs * self._scale
        return torch.addcmul(self._offset, inputs, self._scale)


def _windows(height: int, width: int) -> Tensor:
    """For each variant, where each pixel of the augmented image lies in the stored one."""
    padded = np.pad(np.arange(height * width).reshape(height, width), PAD, mode="reflect")
    mirrored = padded[:, ::-1]
    crops = [np.lib.stride_tricks.sliding_window_view(side, (height, width)) for side in (padded, mirrored)]
    return torch.from_numpy(np.stack(crops, 2)).flatten(3).flatten(0, 2)

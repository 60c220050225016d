"""A split of the data on the worker's device, turned into model inputs a batch at a time."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.data.dataset import Dataset, Split
from fedsim.training.batches import FLIP, LEFT, PAD, SAMPLE, TOP


def upload(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy to the device without making the host wait for the work that is queued there."""
    tensor = torch.as_tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Inputs:
    def __init__(self, dataset: Dataset, split: Split, device: torch.device, dtype: torch.dtype) -> None:
        self._stored = torch.from_numpy(split.inputs()).to(device)
        self._dtype, self._images, self._augment = dtype, dataset.images, dataset.augment
        if dataset.images:
            mean, std = (
                torch.tensor(v, dtype=torch.float64)[:, None, None] for v in (dataset.mean, dataset.std)
            )
            self._scale = (1 / (255 * std)).to(device, dtype)
            self._shift = (mean / std).to(device, dtype) if mean.any() else None

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, samples: Tensor | slice) -> Tensor:
        """These samples as they are."""
        return self._convert(self._stored[samples])

    def drawn(self, draws: Tensor) -> Tensor:
        """[client, batch, ...] training inputs for [client, batch, 5] draws."""
        flat = draws.flatten(0, 1)
        batch = self._stored.index_select(0, flat[:, SAMPLE])
        if self._augment:
            batch = _crop_and_flip(batch, flat)
        return self._convert(batch).unflatten(0, draws.shape[:2])

    def _convert(self, batch: Tensor) -> Tensor:
        if not self._images:
            return batch.to(self._dtype if batch.is_floating_point() else batch.dtype, copy=True)
        batch = batch.to(self._dtype).mul_(self._scale)
        return batch if self._shift is None else batch.sub_(self._shift)


def _crop_and_flip(images: Tensor, draws: Tensor) -> Tensor:
    count, _, height, width = images.shape
    padded = F.pad(images, (PAD,) * 4, mode="reflect")
    windows = torch.stack([padded, padded.flip(3)]).unfold(3, height, 1).unfold(4, width, 1)
    each = torch.arange(count, device=images.device)
    return windows[draws[:, FLIP], each, :, draws[:, TOP], draws[:, LEFT]]

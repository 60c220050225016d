"""A split of the data on the worker's device, turned into model inputs a batch at a time."""

import numpy as np
import torch
from torch import Tensor

from fedsim.data.dataset import PAD, Dataset, Split
from fedsim.training.batches import FLIP, LEFT, SAMPLE, TOP


def upload(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy to the device without making the host wait for the work that is queued there."""
    tensor = torch.as_tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Inputs:
    def __init__(self, dataset: Dataset, split: Split, device: torch.device, dtype: torch.dtype) -> None:
        self._stored = torch.from_numpy(split.inputs()).to(device)
        self._dtype, self._images = dtype, dataset.images
        augment = dataset.augment and split is dataset.train
        self._windows = _windows(*dataset.input_shape[1:]).to(device) if augment else None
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
        if self._windows is not None:
            which = (flat[:, TOP] * (2 * PAD + 1) + flat[:, LEFT]) * 2 + flat[:, FLIP]
            places = self._windows.index_select(0, which)[:, None].expand(-1, batch.shape[1], -1)
            batch = batch.flatten(2).gather(2, places).view(batch.shape)
        return self._convert(batch).unflatten(0, draws.shape[:2])

    def _convert(self, batch: Tensor) -> Tensor:
        if not self._images:
            return batch.to(self._dtype if batch.is_floating_point() else batch.dtype, copy=True)
        batch = batch.to(self._dtype).mul_(self._scale)
        return batch if self._shift is None else batch.sub_(self._shift)


def _windows(height: int, width: int) -> Tensor:
    """For each (top, left, flip), where each pixel of an augmented image lies in the stored one."""
    padded = np.pad(np.arange(height * width).reshape(height, width), PAD, mode="reflect")
    views = [np.lib.stride_tricks.sliding_window_view(p, (height, width)) for p in (padded, padded[:, ::-1])]
    return torch.from_numpy(np.stack(views, 2)).flatten(3).flatten(0, 2)

"""Feeding data that is larger than the device or the memory, from its files."""

import mmap
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.data.dataset import Dataset, Split
from fedsim.engine.feed import Feed, Mislabel
from fedsim.tasks.task import Fields
from fedsim.util.tensors import upload

_STEPS_AHEAD = 3
_ROWS_AT_ONCE = 32
"""Linux may map two megabytes around each row that is read, until the map is let go."""


class _File:
    """An array on disk. It is mapped only while a few rows are read, so that memory stays flat."""

    def __init__(self, file: BinaryIO, dtype: np.dtype, shape: tuple[int, ...], offset: int = 0) -> None:
        self.dtype = dtype
        self.shape = shape
        self._mapped = partial(np.memmap, file, dtype, offset=offset, shape=shape)
        weakref.finalize(self, file.close)

    def read(self, samples: np.ndarray) -> np.ndarray:
        rows = np.empty((len(samples), *self.shape[1:]), self.dtype)
        for start in range(0, len(samples), _ROWS_AT_ONCE):
            piece = slice(start, start + _ROWS_AT_ONCE)
            mapped: Any = self._mapped(mode="r")
            # Otherwise the system reads far beyond each row.
            mapped.base.madvise(mmap.MADV_RANDOM)
            rows[piece] = mapped[samples[piece]]
        return rows

    def write(self, samples: np.ndarray, rows: np.ndarray) -> None:
        self._mapped(mode="r+")[samples] = rows


class _Slots(NamedTuple):
    """One step's samples on the device. They never move, so a CUDA graph can read them."""

    samples: Tensor
    """Their places in the split, ascending. The last is repeated where slots are left over."""
    fields: Fields


class StreamedFeed(Feed):
    """Reads the next steps' samples on a thread, and copies them into slots before each step.

    What is drawn depends only on the seed and the round, so there is no state to save for a resume.
    """

    def __init__(self, dataset: Dataset, split: Split, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(dataset, split, device, dtype)
        arrays: dict[str, Any] = split.fields()
        self._files = {
            name: _File(Path(array.filename).open("rb"), array.dtype, array.shape, array.offset)  # noqa: SIM115
            for name, array in arrays.items()
        }
        self._reader = ThreadPoolExecutor(1, "fedsim-feed")
        self._slots: dict[int, _Slots] = {}
        """For each size of step."""
        self._current: _Slots | None = None
        self._wrong: tuple[np.ndarray, _File] | None = None
        """The mislabelled samples, ascending, and a file of their targets."""

    def steps(self, samples: np.ndarray, most: int) -> Iterator[None]:
        if most not in self._slots:
            self._slots[most] = self._new_slots(most)
        slots = self._slots[most]
        reads = (self._reader.submit(self._read_step, own, most) for own in samples)
        ahead = deque(islice(reads, _STEPS_AHEAD))
        try:
            while ahead:
                places, fields = ahead.popleft().result()
                ahead.extend(islice(reads, 1))
                _fill(slots.samples, places)
                for name, values in fields.items():
                    _fill(slots.fields[name], values)
                self._current = slots
                yield
        finally:
            self._current = None

    def targets(self, samples: np.ndarray) -> np.ndarray:
        targets = self._files["y"].read(samples)
        if self._wrong is not None:
            mislabelled, file = self._wrong
            places = mislabelled.searchsorted(samples).clip(max=len(mislabelled) - 1)
            is_wrong = mislabelled[places] == samples
            targets[is_wrong] = file.read(places[is_wrong])
        return targets

    def mislabel(self, samples: np.ndarray, wrong: Mislabel) -> None:
        if not len(samples):
            return
        true = self._files["y"]
        mislabelled = np.sort(samples)
        file = _File(tempfile.TemporaryFile(), true.dtype, (len(samples), *true.shape[1:]))  # noqa: SIM115
        for piece, targets in self._wrong_targets(samples, wrong):
            file.write(mislabelled.searchsorted(piece), targets)
        self._wrong = mislabelled, file

    def _read(self, samples: np.ndarray) -> Fields:
        return {name: upload(values, self._device) for name, values in self._on_host(samples).items()}

    def _gather(self, samples: Tensor) -> Fields:
        if self._current is None:
            return self._read(samples.cpu().numpy())
        # A graph may cover rows without a client. Their draws are 0, which finds the first slot.
        slots = torch.searchsorted(self._current.samples, samples.contiguous())
        return {name: values.index_select(0, slots) for name, values in self._current.fields.items()}

    def _on_host(self, samples: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: self.targets(samples) if name == "y" else file.read(samples)
            for name, file in self._files.items()
        }

    def _read_step(self, drawn: np.ndarray, most: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        samples = np.unique(drawn)
        return np.pad(samples, (0, most - len(samples)), "edge"), self._on_host(samples)

    def _new_slots(self, count: int) -> _Slots:
        first = self._read(np.zeros(1, np.int64))
        fields = {name: values.new_zeros(count, *values.shape[1:]) for name, values in first.items()}
        return _Slots(torch.zeros(count, dtype=torch.int64, device=self._device), fields)


def _fill(slots: Tensor, values: np.ndarray) -> None:
    """The copy is queued behind the last step, which may still be reading the slots."""
    source = torch.from_numpy(values)
    slots[: len(values)].copy_(source.pin_memory() if slots.is_cuda else source, non_blocking=True)

"""Collecting one field of samples that come one at a time, in a temporary file once there are many."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from fedsim.data import pieces
from fedsim.errors import require

_MOST_WAITING = 1 << 14


class ArraySpool:
    """Arrays of numbers, all of one shape."""

    def __init__(self) -> None:
        self._waiting: list[np.ndarray] = []
        self._file: IO[bytes] | None = None
        self._shape: tuple[int, ...] = ()
        self._dtype = np.dtype(bool)

    def append(self, array: np.ndarray) -> None:
        if len(self._waiting) >= _MOST_WAITING or len(self._waiting) * array.size >= pieces.PIECE_VALUES:
            self._flush()
        self._waiting.append(array)

    def stacked(self) -> np.ndarray:
        """All the arrays, in the type that NumPy would give them together."""
        if self._file is None:
            return np.stack(self._waiting)
        self._flush()
        with self._file:
            return self._mapped()

    def _flush(self) -> None:
        piece = np.stack(self._waiting)
        self._waiting = []
        dtype = np.result_type(self._dtype, piece.dtype)
        if self._file is None or dtype != self._dtype:
            self._start_again(dtype)
        assert self._file is not None
        self._file.write(piece.astype(dtype).tobytes())
        self._shape = (len(piece) + sum(self._shape[:1]), *piece.shape[1:])

    def _start_again(self, dtype: np.dtype) -> None:
        wider = tempfile.TemporaryFile()  # noqa: SIM115
        if self._file is not None:
            with self._file:
                for piece in pieces.pieces(self._mapped()):
                    wider.write(piece.astype(dtype).tobytes())
        self._file = wider
        self._dtype = dtype

    def _mapped(self) -> np.ndarray:
        assert self._file is not None
        self._file.flush()
        require(0 not in self._shape, "the samples hold no values")
        return np.memmap(self._file, self._dtype, "r", shape=self._shape)


class _Stored(NamedTuple):
    start: int
    length: int
    mode: str
    size: tuple[int, int]
    palette: tuple[str, bytes] | None
    transparency: Any


class ImageSpool:
    """Pillow images as they are, since how each is converted depends on all the others."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._stored: list[_Stored] = []
        weakref.finalize(self, self._file.close)

    def append(self, image: Image.Image) -> None:
        pixels = image.tobytes()
        palette = None
        if image.mode in ("P", "PA") and image.palette:
            palette = (image.palette.mode, bytes(image.getpalette(None) or []))
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(pixels)
        transparency = image.info.get("transparency")
        self._stored.append(_Stored(start, len(pixels), image.mode, image.size, palette, transparency))

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, row: int) -> Image.Image:
        stored = self._stored[row]
        self._file.seek(stored.start)
        image = Image.frombytes(stored.mode, stored.size, self._file.read(stored.length))
        if stored.palette:
            image.putpalette(stored.palette[1], stored.palette[0])
        if stored.transparency is not None:
            image.info["transparency"] = stored.transparency
        return image

    def __iter__(self) -> Iterator[Image.Image]:
        return map(self.__getitem__, range(len(self)))

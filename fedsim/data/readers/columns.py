"""Making arrays of what a function gives as the inputs, labels, clients or other fields of its sets."""

import zlib
from enum import Enum
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps

from fedsim.data.pieces import Lazy, Rows
from fedsim.data.readers import pictures
from fedsim.data.readers.pictures import Converter
from fedsim.data.readers.spool import ArraySpool, ImageSpool
from fedsim.errors import BadInput, require


class Role(Enum):
    """What a field is for. Any other field goes by its name, which thus cannot clash with these."""

    INPUTS = "inputs"
    LABELS = "labels"
    CLIENTS = "clients"

    def __str__(self) -> str:
        return self.value


class Column:
    """One field of a set, collected sample by sample."""

    def __init__(self, which: str, role: Role | str, size: tuple[int, int] | None) -> None:
        self.images: ImageSpool | None = None
        self._which = which
        self._role = role
        self._size = size
        self._numbers: ArraySpool | None = None
        self._others: list[Any] = []
        """Text and Python objects."""
        self._count = 0
        self._shape: tuple[int, ...] = ()

    def append(self, value: Any) -> None:
        value = self._snapshot(value)
        self._check_shape(value)
        is_image = isinstance(value, Image.Image)
        are_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if not self._count:
            self.images = ImageSpool() if is_image else None
            self._numbers = ArraySpool() if are_numbers else None
        if self.images is not None and is_image:
            self.images.append(value)
        elif self._numbers is not None and are_numbers:
            self._numbers.append(value)
        elif self.images is None and self._numbers is None and not is_image:
            self._others.append(value)
        else:
            raise BadInput(f"{self._what} lack a value in sample {self._count}, or it is unlike sample 0's")
        self._count += 1

    def rows(self, converter: Converter) -> Rows:
        images = self.images
        if images is not None:
            return Lazy(
                np.arange(len(images)),
                lambda rows: np.stack([np.asarray(converter.convert(images[row])) for row in rows]),
            )
        if self._numbers is not None:
            return self._numbers.stacked()
        if isinstance(self._others[0], str):
            return np.array(self._others, object)
        return without_objects(self._what, np.stack(self._others))

    @property
    def _what(self) -> str:
        return f"the {self._which} {self._role}"

    def _snapshot(self, value: Any) -> Any:
        """A copy, because a data set may fill the same buffer for every sample."""
        size = self._size
        if isinstance(value, Image.Image) and self._role is Role.LABELS:
            return pictures.mask_values(value, size)
        if isinstance(value, Image.Image):
            return ImageOps.fit(value, size) if size and size != value.size else value
        is_text = isinstance(value, str) and self._role is Role.INPUTS
        return value if is_text else np.array(_from_torch(value))

    def _check_shape(self, value: Any) -> None:
        is_image = isinstance(value, Image.Image)
        shape = (value.height, value.width) if is_image else getattr(value, "shape", ())
        if not self._count:
            self._shape = shape
        if shape != self._shape:
            advice = "give --image-size" if is_image else "resize or pad them to one shape"
            raise BadInput(
                f"{self._which} sample {self._count} has shapes that differ from sample 0's: {shape} and "
                f"{self._shape} in its {self._role}; {advice}"
            )


def checksum(value: Any) -> int:
    """Equal for two readings of a field that hold the same values, even missing ones."""
    value = value if isinstance(value, Image.Image) else np.asarray(_from_torch(value))
    is_object = isinstance(value, np.ndarray) and value.dtype == object
    return zlib.crc32(repr(value).encode() if is_object else value.tobytes())


def gather(
    which: str, role: Role | str, column: Any, size: tuple[int, int] | None
) -> Rows | pd.DataFrame | Column:
    """A field of all the samples as an array, a DataFrame or a `Column`."""
    if isinstance(column, pd.DataFrame):
        return column
    if hasattr(column, "toarray"):  # a sparse matrix, as scikit-learn's encoders return
        return column.toarray()
    if hasattr(column, "chunks") and role is Role.INPUTS:  # an array on disk, as h5py and Zarr give
        return Lazy(column, np.asarray)
    if not isinstance(column, list | tuple | range):
        column = np.asarray(_from_torch(column))
        is_text = column.dtype.kind == "U" and role is Role.INPUTS
        if column.ndim != 1 or not (column.dtype == object or is_text):
            return column
    require(len(column), f"the {which} set is empty")
    gathered = Column(which, role, size)
    for value in column:
        gathered.append(value)
    return gathered


def to_arrays(role: Role | str, train: Any, test: Any, converter: Converter) -> list[Any]:
    """Convert a gathered column of both sets together, so that they agree. None stays None."""
    if isinstance(train, pd.DataFrame) and isinstance(test, pd.DataFrame):
        test = _same_columns(str(role), train, test)
    for column in (train, test):
        for image in (column.images or ()) if isinstance(column, Column) else ():
            converter.survey(image)
    converter.explain()
    return [_array(f"the training {role}", train, converter), _array(f"the test {role}", test, converter)]


def without_objects(what: str, column: np.ndarray) -> np.ndarray:
    """An array of Python objects as one of numbers or text."""
    if column.dtype != object or not column.ndim:
        return column
    missing = pd.isna(column).reshape(len(column), -1).any(axis=1)
    require(not missing.any(), f"{what} lack a value in sample {missing.argmax()}; drop or fill it")
    try:
        return np.array(column.tolist())
    except ValueError:
        raise BadInput(f"{what} differ in length; pad them to one") from None


def check_order(which: str, columns: list[Any]) -> None:
    """Rows are paired by position, where a pandas user may count on their index."""
    indexes = [column.index for column in columns if isinstance(column, pd.DataFrame | pd.Series)]
    for index in indexes[1:]:
        require(
            index.equals(indexes[0]) or set(index) != set(indexes[0]),
            f"the {which} set's pandas objects have the same index in different orders; align them with "
            ".loc, or use .to_numpy() to pair their rows as they stand",
        )


def _same_columns(role: str, train: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    if train.columns.equals(test.columns):
        return test
    lone = train.columns.symmetric_difference(test.columns, sort=False)
    require(
        lone.empty,
        f"the training and test {role} have different columns ({', '.join(map(str, lone[:5]))}); "
        "encode the table before splitting it",
    )
    return test[train.columns]


def _array(what: str, column: Any, converter: Converter) -> Rows | None:
    if isinstance(column, Column):
        return column.rows(converter)
    if isinstance(column, pd.DataFrame):
        column = _from_frame(what, column)
    return without_objects(what, column) if isinstance(column, np.ndarray) else column


def _from_frame(what: str, frame: pd.DataFrame) -> np.ndarray:
    # A single column may be the labels or the clients, which can be text.
    if frame.shape[1] > 1:
        for name, column in frame.items():
            if pd.api.types.infer_dtype(np.asarray(column)) in ("string", "bytes", "datetime64", "mixed"):
                raise BadInput(f"the column {name!r} of {what} is not numeric; encode or drop it")
    return frame.to_numpy()


def _from_torch(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)

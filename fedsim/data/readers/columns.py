"""Making arrays of what a function gives as the inputs, labels or clients of its training and test sets."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from fedsim.data.readers.pictures import Converter
from fedsim.errors import BadInput, require


def snapshot(value: Any) -> np.ndarray | Image.Image:
    """A copy of one sample's field, because a data set may fill the same buffer for every sample."""
    return value.copy() if isinstance(value, Image.Image) else np.array(_from_torch(value))


def are_equal(one: np.ndarray | Image.Image, other: np.ndarray | Image.Image) -> bool:
    """Whether two snapshots hold the same values. Missing values are equal, and are refused later."""
    if isinstance(one, np.ndarray) and one.dtype == object:
        return repr(one) == repr(other)
    return one.tobytes() == other.tobytes()


def shape_of(value: np.ndarray | Image.Image) -> tuple[int, ...]:
    return (value.height, value.width) if isinstance(value, Image.Image) else value.shape


def gather(column: Any) -> Any:
    """The column as an array, a DataFrame, or a list with a snapshot for each sample."""
    if isinstance(column, pd.DataFrame):
        return column
    if isinstance(column, list | tuple | range):
        return [snapshot(value) for value in column]
    if hasattr(column, "toarray"):  # a sparse matrix, as scikit-learn's encoders return
        return column.toarray()
    array = np.asarray(_from_torch(column))
    if array.dtype == object and array.ndim == 1:
        return [snapshot(value) for value in array]
    return array


def to_arrays(role: str, train: Any, test: Any) -> list[Any]:
    """Convert a gathered column of both sets together, so that they agree. None stays None."""
    if isinstance(train, pd.DataFrame) and isinstance(test, pd.DataFrame):
        test = _same_columns(role, train, test)
    converter = Converter()
    for column in (train, test):
        for value in column if isinstance(column, list) else ():
            if isinstance(value, Image.Image):
                converter.survey(value)
    converter.explain()
    return [_array(f"the training {role}", train, converter), _array(f"the test {role}", test, converter)]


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


def _array(what: str, column: Any, converter: Converter) -> np.ndarray | None:
    if column is None:
        return None
    if isinstance(column, pd.DataFrame):
        column = _from_frame(what, column)
    if isinstance(column, list):
        column = np.stack(
            [
                np.asarray(converter.convert(each)) if isinstance(each, Image.Image) else each
                for each in column
            ]
        )
    if column.dtype != object or not column.ndim:
        return column
    missing = pd.isna(column).reshape(len(column), -1).any(axis=1)
    require(not missing.any(), f"{what} lack a value in sample {missing.argmax()}; drop or fill it")
    return np.array(column.tolist())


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

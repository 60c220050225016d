"""A table's labels and client ids. A gap in either is refused, since no value could stand in for it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsim.data.readers.arrays import distinct
from fedsim.data.readers.groups import MOST_CLASSES
from fedsim.data.readers.table_files import Table
from fedsim.data.readers.table_inputs import FEW, MOSTLY, Column, distinct_text, distinct_words
from fedsim.errors import require
from fedsim.util.numbers import is_gap

_FLAGS = {"true": 1.0, "yes": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "0": 0.0}
_FILL = "fill it in or remove the row"
_LONGEST_LABEL = 200


def read_targets(columns: list[Column], task: str | None) -> tuple[np.ndarray | None, str | None]:
    """The labels as text or as numbers, and the task if it is given or only a table can tell."""
    if not columns:
        return None, task
    if len(columns) > 1:
        values = np.column_stack([_numbers(column) for column in columns])
        if task is None and not np.isin(values, (0, 1)).all():
            task = "regression" if any(len(np.unique(each)) > FEW for each in values.T) else None
        return values, task
    (column,) = columns
    if column.is_text.any() and task not in ("regression", "multilabel"):
        return _class_names(column, is_told=task is not None), task
    values = _numbers(column)
    if (values % 1).any() or task == "regression":
        return values, task
    return values.astype(np.int64), task or _task_of_whole_numbers(column)


def read_clients(tables: list[Table], name: str) -> tuple[np.ndarray, np.ndarray]:
    """The clients' names in order, and each row's place among them. A test file may lack the column."""
    parts = [(table, table.find(name)) for table in tables if table.has(name)]
    column = Column(name, parts, np.empty(0), np.empty(0, bool))
    # pandas writes whole numbers as 3.0 in a column that once had a gap.
    known, codes = distinct_text(pc.replace_substring_regex(column.text(), r"^(\d+)\.0$", r"\1"))
    column.refuse(_is_missing(known, ("na", "none"))[codes], _FILL)
    lowered, folded = distinct_words(known)
    if len(lowered) < len(known):
        alike = np.flatnonzero(folded == np.bincount(folded).argmax())
        *_, rarer, usual = alike[np.argsort(np.bincount(codes)[alike], kind="stable")]
        column.refuse(
            codes == rarer, f"other rows have {known[usual].as_py()!r}; spell each client in one way"
        )
    names, places = distinct([known.to_numpy(zero_copy_only=False).astype(str)])
    return names, places[codes]


def _numbers(column: Column) -> np.ndarray:
    values = column.values
    if column.is_text.any():
        known, codes = distinct_text(pc.utf8_lower(column.text()))
        flags = np.array([_FLAGS.get(word, np.nan) for word in known.to_pylist()])[codes]
        column.refuse(column.is_text & np.isnan(flags), "this label must be a number")
        values = np.where(column.is_text, flags, values)
    column.refuse(np.isnan(values), _FILL)
    column.require_finite()
    return values


def _class_names(column: Column, is_told: bool) -> np.ndarray:
    """`Yes` and `yes` are one class."""
    known, codes = distinct_text(column.text())
    column.refuse(_is_missing(known, ("none",))[codes], _FILL)
    if not is_told and column.share_of_numbers() > MOSTLY:
        column.refuse(column.is_text, "write a number, or give --task classification if this is a class")
    is_long = pc.utf8_length(known).to_numpy() > _LONGEST_LABEL
    column.refuse(is_long[codes], "that is too long for the name of a class")
    lowered, folded = distinct_words(known)
    # Classes are numbered by name. Capitals must not change that order, by which `yes` is the positive one.
    names = known if np.array_equal(folded, np.arange(len(known))) else lowered
    return names.to_numpy(zero_copy_only=False).astype(str)[folded][codes]


def _is_missing(known: pa.Array, answers: tuple[str, ...]) -> np.ndarray:
    """`answers` are marks of a gap that may well be meant as words here."""
    return is_gap(known) & ~pc.is_in(pc.utf8_lower(known), pa.array(answers)).to_numpy(zero_copy_only=False)


def _task_of_whole_numbers(column: Column) -> str:
    """A few values are classes, and prices are quantities. Ages and the numbers of 50 classes look alike."""
    known = np.unique(column.values)
    if len(known) <= FEW:
        return "classification"
    is_sparse = known[-1] - known[0] > 2 * len(known)
    require(
        len(known) > MOST_CLASSES or (is_sparse and 5 * len(known) > len(column.values)),
        f"{column.name} holds {len(known):,} different whole numbers, from {known[0]:.0f} to "
        f"{known[-1]:.0f}; say what they are with --task regression or --task classification",
    )
    return "regression"

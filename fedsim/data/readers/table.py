"""A table as a data set: which columns are the labels, the clients and the inputs, and which rows test."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedsim.data import subsets
from fedsim.data.pieces import Lazy, Rows, take
from fedsim.data.readers import table_inputs, table_labels
from fedsim.data.readers.arrays import Arrays, Samples, naming, note
from fedsim.data.readers.groups import rough_groups
from fedsim.data.readers.headings import names_people
from fedsim.data.readers.table_files import Table, from_frame, open_table, spelling
from fedsim.data.readers.table_inputs import FEW, Category, Column, LeftOut, Number, distinct_text
from fedsim.data.readers.texts import tidy_texts
from fedsim.data.readers.tidy import test_rows_of, tidy
from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput, require
from fedsim.util.numbers import is_gap

MOST_INPUTS = 10**9
"""Rows times inputs, with an input for each level of a category."""

_MOST_NAMED = 8


class _People(NamedTuple):
    """Whom a table's rows are about. A model could recognise a patient whom it was trained on."""

    heading: str
    of_row: np.ndarray
    """A number from 0 for each row's person."""


def read(path: Path, settings: DataSettings) -> Arrays:
    named = settings.label or settings.text_column
    if not named:
        raise BadInput(f"{path} is a table; say which column to predict with --label COLUMN")
    paths = [path, Path(settings.test_file)] if settings.test_file else [path]
    require(len(paths) == 1 or paths[0].resolve() != paths[1].resolve(), "--test-file is the training file")
    return _prepare([open_table(each, named) for each in paths], settings)


def from_frames(train: Any, test: Any | None, settings: DataSettings) -> Arrays:
    """From pyarrow tables or pandas frames."""
    require(settings.label or settings.text_column, "say which column to predict with --label COLUMN")
    tables = [from_frame(train, "the training set")]
    if test is not None:
        tables.append(from_frame(test, "the test set"))
    return _prepare(tables, settings)


def inputs_of(frame: Any, earlier: Mapping[str, Any]) -> np.ndarray:
    """A pandas frame's rows as a trained model takes them, but for standardising."""
    # The other columns may hold anything.
    wanted = {spelling(described["name"]) for described in earlier["columns"]}
    kept = [spelling(str(name)) in wanted for name in frame.columns]
    require(any(kept), f"the table lacks the trained model's inputs, such as {earlier['columns'][0]['name']}")
    table = from_frame(frame.loc[:, kept], "the table")
    features = _as_earlier(_columns([table], _earlier_inputs(table, earlier, taken=[])), earlier)
    return _inputs(features, len(table), table.source)[0][:]


def _prepare(tables: list[Table], settings: DataSettings) -> Arrays:
    """`tables` has the training file and any test file. Rows are counted through both."""
    first = tables[0]
    labels = _listed(first, settings.label)
    client = [first.find(settings.client_column)] if settings.client_column else []
    text = [first.find(settings.text_column)] if settings.text_column else []
    roles = [*labels, *client, *text, *_listed(first, settings.ignore_columns)]
    for index in roles:
        require(roles.count(index) == 1, f"the column {first.header[index]} is named twice; give it one role")
    # Columns without a heading are a saved index, or a spreadsheet's margin.
    others = [index for index, name in enumerate(first.header) if name and index not in roles]
    if settings.earlier and not text:
        others = _earlier_inputs(first, settings.earlier, taken=roles)
    columns = _columns(tables, labels if text else labels + others)

    targets, task = table_labels.read_targets(columns[: len(labels)], settings.targets)
    owners = None
    if client:
        client_names, owners = table_labels.read_clients(tables, first.header[client[0]])
    people = _people(first, owners, taken=[*labels, *client, *text])
    count = sum(map(len, tables))
    if len(tables) > 1:
        train = np.arange(len(first))
        test = np.arange(len(first), count)
    elif settings.scores_all:
        train = test = np.arange(count)
    else:
        groups = np.zeros(count, np.int64) if targets is None else targets
        train, test = _hold_out(groups, owners, people)

    def samples(inputs: Rows, chosen: np.ndarray) -> Samples:
        # A test file need not name its clients.
        clients = None if owners is None or chosen[-1] >= len(owners) else owners[chosen]
        return Samples(take(inputs, chosen), None if targets is None else targets[chosen], clients)

    names = [first.header[index] for index in labels]
    # The checks that all sources share know the labels only as y_train and y_test.
    source = f"{first.source}, --label {settings.label}" if labels else first.source
    if text:
        name = first.header[text[0]]
        texts = np.concatenate([table.text(table.find(name), trim=False).to_numpy() for table in tables])
        with naming(source):
            arrays = tidy_texts(
                samples(texts, train), samples(texts, test), replace(settings, task=settings.task or task)
            )
        described: dict[str, Any] = {"text_column": name}
    else:
        if settings.earlier:
            features = _as_earlier(columns[len(labels) :], settings.earlier)
        else:
            features = _features(columns[len(labels) :], train, first.source)
        inputs, numbers, described = _inputs(features, count, first.source)
        with naming(source):
            arrays = tidy(samples(inputs, train), samples(inputs, test), task=task, numbers=numbers)
    if people:
        arrays = replace(arrays, people=people.of_row[train])
    # Running text is cut into blocks, and loses the clients that have too little for one.
    if owners is not None and labels and arrays.task != "language":
        arrays = replace(arrays, client_names=tuple(client_names[np.unique(owners[train])].tolist()))
    return _with_names(replace(arrays, preprocessing=arrays.preprocessing | described), names)


def _hold_out(
    labels: np.ndarray, owners: np.ndarray | None, people: _People | None
) -> tuple[np.ndarray, np.ndarray]:
    """The training and the test rows."""
    if people is None:
        return test_rows_of(labels, owners)
    first_rows = np.unique(people.of_row, return_index=True)[1]
    clients = None if owners is None else owners[first_rows]
    held = subsets.test_rows(rough_groups(labels[first_rows]), clients)[1]
    is_held = np.isin(people.of_row, held)
    note(
        f"Note: there is no test set, so a fixed fifth of the values of {people.heading} is held "
        f"out, with all their rows ({is_held.sum():,})."
    )
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def _people(table: Table, owners: np.ndarray | None, taken: list[int]) -> _People | None:
    """None unless a column names many people, and some of them have several rows."""
    named = [index for index, name in enumerate(table.header) if names_people(name) and index not in taken]
    if not named:
        return None
    known, codes = distinct_text(table.text(named[0]))
    # A row without an id stands alone, and two clients may use the same ids.
    ids = np.where(is_gap(known)[codes], len(known) + np.arange(len(codes)), codes)
    clients = 0 if owners is None else owners[: len(table)]
    everyone, of_row = np.unique(clients * (ids.max() + 1) + ids, return_inverse=True)
    return _People(table.header[named[0]], of_row) if FEW < len(everyone) < len(table) else None


def _listed(table: Table, names: str | None) -> list[int]:
    """The columns in a list with commas. A heading may have a comma of its own."""
    if not names:
        return []
    return [table.find(name.strip()) for name in ([names] if table.has(names) else names.split(","))]


def _columns(tables: list[Table], indices: list[int]) -> list[Column]:
    """These columns of the first table, each joined with its namesake in the second."""
    names = [tables[0].header[index] for index in indices]
    places = [[table.find(name) for name in names] for table in tables]
    numbers = [table.numbers(found) for table, found in zip(tables, places, strict=True)]
    return [
        Column.join(
            list(zip(tables, found, strict=True)),
            [each[index] for each, index in zip(numbers, found, strict=True)],
        )
        for found in zip(*places, strict=True)
    ]


def _earlier_inputs(table: Table, earlier: Mapping[str, Any], taken: list[int]) -> list[int]:
    """The columns that a trained model takes, in its order."""
    require("columns" in earlier, f"{table.source} is a table, and the trained model's data was not")
    names = [described["name"] for described in earlier["columns"]]
    missing = [name for name in names if not table.has(name) or table.find(name) in taken]
    require(
        not missing, f"{table.source} lacks inputs of the trained model: {', '.join(missing[:_MOST_NAMED])}"
    )
    return [table.find(name) for name in names]


def _as_earlier(columns: list[Column], earlier: Mapping[str, Any]) -> list[Number | Category]:
    return list(map(table_inputs.encode_as, columns, earlier["columns"]))


def _features(columns: list[Column], train: np.ndarray, source: str) -> list[Number | Category]:
    """The columns that a model can learn from."""
    encoded = [table_inputs.encode(column, train) for column in columns]
    features = [each for each in encoded if not isinstance(each, LeftOut)]
    unused = [f"{each.name} ({each.reason})" for each in encoded if isinstance(each, LeftOut)]
    left_out = ", ".join(unused[:_MOST_NAMED])
    if len(unused) > _MOST_NAMED:
        left_out += f" and {len(unused) - _MOST_NAMED:,} more"
    advice = f", since these are left out: {left_out}. For text, give --text-column" if unused else ""
    require(features, f"{source} has no column to learn from{advice}")
    if unused:
        note(f"Note: these columns are not used as inputs: {left_out}.")
    return features


def _inputs(
    features: list[Number | Category], count: int, source: str
) -> tuple[Lazy, tuple[int, ...], dict[str, Any]]:
    """The inputs of all `count` rows, which of them are to be standardised, and how they were made."""
    starts = np.cumsum([0, *(each.width for each in features)]).tolist()
    require(
        count * starts[-1] <= MOST_INPUTS,
        f"{source} makes {starts[-1]:,} inputs for each of {count:,} rows, and the limit is {MOST_INPUTS:,} "
        "in all; leave some columns out with --ignore-columns",
    )

    def build(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([each.inputs(rows) for each in features], axis=1, dtype=np.float64)

    numbers = tuple(start for start, each in zip(starts, features, strict=False) if isinstance(each, Number))
    return Lazy(np.arange(count), build), numbers, {"columns": [each.describe() for each in features]}


def _with_names(arrays: Arrays, labels: list[str]) -> Arrays:
    """Call the outputs by their columns, where each has one."""
    if not labels:
        return arrays
    arrays = replace(arrays, preprocessing=arrays.preprocessing | {"label_columns": labels})
    if arrays.task == "multilabel":
        groups = [*labels, *(arrays.group_names or [])[len(labels) :]]
        return replace(arrays, class_names=labels, group_names=groups)
    if arrays.task == "classification" and len(labels) > 1:
        return replace(arrays, class_names=[labels[int(name)] for name in arrays.class_names])
    return arrays

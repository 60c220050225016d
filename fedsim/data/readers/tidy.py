"""Checking the arrays of any source, and bringing them into the one form that training uses."""

from dataclasses import replace

import numpy as np

from fedsim.data import subsets
from fedsim.data.pieces import Rows
from fedsim.data.readers import targets
from fedsim.data.readers.arrays import Arrays, Samples, as_type, finite, flat_ids, note, number_owners
from fedsim.data.readers.groups import rough_groups
from fedsim.data.readers.inputs import tidy_inputs
from fedsim.data.settings import DataSettings
from fedsim.errors import require


def tidy(
    train: Samples,
    test: Samples,
    task: str | None = None,
    numbers: tuple[int, ...] = (),
    are_tokens: bool = False,
) -> Arrays:
    """Refuse what cannot be trained on, naming the array as a .npz does, and convert the rest.

    `task` is `DataSettings.targets`; without it, the targets decide. `numbers` is as in `Arrays`.
    Token ids from a tokenizer stay as narrow as they are.
    """
    _check_lengths("train", train)
    _check_lengths("test", test)
    require(
        train.owners is not None or test.owners is None,
        "only the test samples have client ids; give those of the training samples too, as `client`",
    )
    inputs = [train.inputs, test.inputs] if numbers or are_tokens else tidy_inputs(train.inputs, test.inputs)
    owners = number_owners(
        None if train.owners is None else flat_ids("client", train.owners),
        None if test.owners is None else flat_ids("client_test", test.owners),
    )
    _check_extras(train.extras, test.extras)
    train = replace(train, inputs=inputs[0], owners=owners[0], extras=_extras("train", train))
    test = replace(test, inputs=inputs[1], owners=owners[1], extras=_extras("test", test))
    return replace(targets.prepare(train, test, task), numbers=numbers)


def split_off_test(samples: Samples, settings: DataSettings) -> tuple[Samples, Samples]:
    """A training and a test set, for a source that has no test set."""
    _check_lengths("train", samples)
    if settings.scores_all:
        return samples, samples
    labels = np.zeros(len(samples.inputs), np.int64) if samples.labels is None else samples.labels
    train, test = test_rows_of(labels, samples.owners)
    return samples.take(train), samples.take(test)


def test_rows_of(labels: Rows, owners: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The training and the test rows, from labels and client ids as the user gave them."""
    clients = None if owners is None else number_owners(flat_ids("client", owners))[0]
    train, test = subsets.test_rows(rough_groups(labels), clients)
    share = "the" if owners is None else "each client's"
    note(f"Note: there is no test set, so a fixed fifth of {share} samples is held out ({len(test):,}).")
    return train, test


def _check_lengths(name: str, samples: Samples) -> None:
    inputs = samples.inputs
    require(inputs.ndim and inputs.size, f"x_{name} holds no samples (its shape is {inputs.shape})")
    others = {f"y_{name}": samples.labels, "client" if name == "train" else "client_test": samples.owners}
    others |= {f"{key}_{name}": array for key, array in samples.extras.items()}
    for key, array in others.items():
        if array is not None:
            require(
                array.shape[:1] == inputs.shape[:1],
                f"x_{name} has {len(inputs)} samples but {key} has shape {array.shape}; "
                "each needs one row per sample",
            )


def _check_extras(train: dict[str, Rows], test: dict[str, Rows]) -> None:
    lone = sorted(train.keys() ^ test.keys())
    require(not lone, f"only one of the training and test sets has {', '.join(lone)}; give it for both")
    for key, array in train.items():
        require(
            array.shape[1:] == test[key].shape[1:],
            f"a sample's {key} has shape {array.shape[1:]} in the training set but {test[key].shape[1:]} in "
            "the test set; make them alike",
        )


def _extras(name: str, samples: Samples) -> dict[str, Rows]:
    extras: dict[str, Rows] = {}
    for key, array in samples.extras.items():
        kind = array.dtype.kind
        require(kind in "biuf", f"{key}_{name} holds {array.dtype.name}; fields must be real numbers")
        if kind == "f":
            extras[key] = finite(f"{key}_{name}", array)
        else:
            extras[key] = array if kind in "bi" and array.dtype.isnative else as_type(array, np.int64)
    return extras

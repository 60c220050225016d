"""Small data sets for the tests of data and models."""

import numpy as np

from fedsim.data.load import prepare
from fedsim.data.settings import DataSettings


def blobs(train=60, test=30, classes=3, features=5):
    """The arrays of a .npz whose classes a linear model tells apart."""
    rng = np.random.default_rng(0)
    labels = np.arange(train + test) % classes
    inputs = (0.3 * rng.normal(size=(len(labels), features)) + 2 * np.eye(classes, features)[labels]).astype(
        np.float32
    )
    return {
        "x_train": inputs[:train],
        "y_train": labels[:train],
        "x_test": inputs[train:],
        "y_test": labels[train:],
    }


def pictures(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def save(folder, arrays, name="data.npz"):
    np.savez(folder / name, **arrays)
    return str(folder / name)


def load(folder, dataset, **settings):
    """Prepare a data set, or a dict of arrays as a .npz."""
    dataset = save(folder, dataset) if isinstance(dataset, dict) else dataset
    return prepare(DataSettings(dataset, **settings), folder / "scratch")

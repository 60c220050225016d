"""The small problem that checks run on. It is in float64, so rounding cannot hide or fake a fault."""

from pathlib import Path

import numpy as np
from torch import nn

from fedsim.check.clients import SIZES

CLASSES = 4
_FEATURES = 8
_TEST_SAMPLES = 200


def write_data(path: Path) -> None:
    """Well-separated classes. Each client has more of one of them than of the others."""
    random = np.random.default_rng(0)
    client = np.repeat(np.arange(len(SIZES)), SIZES)
    has_clients_class = random.random(len(client)) < 0.3
    y_train = np.where(has_clients_class, client, random.integers(CLASSES, size=len(client)))
    y_test = np.arange(_TEST_SAMPLES) % CLASSES
    x_train = _points(y_train, random)
    x_test = _points(y_test, random)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test, client=client)


def _points(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    centres = 3 * np.eye(CLASSES, _FEATURES)
    return centres[labels] + random.normal(0, 0.7, (len(labels), _FEATURES))


def model(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    # A bias before BatchNorm has a gradient of pure rounding error, which a sign or Adam would magnify.
    first = nn.Linear(input_shape[0], 16, bias=False)
    return nn.Sequential(first, nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, classes)).double()

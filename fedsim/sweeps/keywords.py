"""The keywords of `fedsim.sweep`, as the lists and tables that a config would have."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedsim.data.in_memory import InMemory
from fedsim.settings.sources import Values, key_of


def as_lists(keywords: Mapping[str, Any]) -> Values:
    return {key_of(name): _listed(key_of(name), value) for name, value in keywords.items()}


def _listed(key: str, value: Any) -> Any:
    if key == "dataset":
        # A tuple or a dict is one data set's splits.
        sets = value if isinstance(value, list) else [value]
        return [InMemory(each) if InMemory.fits(each) else each for each in sets]
    if isinstance(value, Mapping):
        return as_lists(value)
    if isinstance(value, np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value

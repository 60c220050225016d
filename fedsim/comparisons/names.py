"""What a reader calls things: algorithms as in their papers, and whatever the user has renamed."""

import importlib
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from fedsim.algorithm import Algorithm
from fedsim.comparisons.identity import Settings, short_name
from fedsim.settings import algorithms, plugins
from fedsim.util import usercode
from fedsim.util.names import choose

OTHERS = "Others"
FAMILIES = (
    "Baselines",
    "Local SGD",
    "Federated averaging",
    "Server rules",
    "Local objectives",
    "Personalised",
    "Asynchronous",
    "Decentralised",
    OTHERS,
)
PAPERS_NAMES = {
    "asyncdiloco": "Async DiLoCo",
    "central": "Centralised",
    "cocod": "CoCoD-SGD",
    "dpsgd": "D-PSGD",
    "hierarchical": "HierFAVG",
    "lgfedavg": "LG-FedAvg",
    "local": "Local only",
    "localsgd": "Local SGD",
    "moon": "MOON",
    "overlap": "Overlap-Local-SGD",
    "perfedavg": "Per-FedAvg",
    "pfedme": "pFedMe",
    "postlocal": "Post-local SGD",
    "qfedavg": "q-FedAvg",
    "scaffold": "SCAFFOLD",
    "streaming": "Streaming DiLoCo",
    "sync": "All-reduce SGD",
    "tracking": "Gradient tracking",
}
"""Every other built-in algorithm's class has the name from its paper."""
COST_SPELLINGS = {"rounds": "round", "time": "sim_s", "wall": "wall_s"}

_PARTITIONS = {"iid": "IID", r"dirichlet:(.+)": r"Dirichlet(\1)", r"labels:(\d+)": r"\1-label"}
_PLACES = ("model", "dataset", "task", "init")
_SELF_EXPLAINING = ("algo", "partition", "model", "dataset")


def show(value: Any) -> str:
    """A setting as one would type it."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value)


def as_stored(value: Any) -> str:
    """The text that a run's settings have for a value from Python, such as an algorithm's class."""
    return usercode.describe(value) if callable(value) else show(value) or "none"


def spellings(value: Any) -> list[str]:
    """The ways to type a setting's value: in full, and for a file or a function by its name alone."""
    text = show(value) or "none"
    return [text, _without_place(text)]


def family_of(algo: str) -> str:
    built_in = _built_in(algo)
    return built_in.family if built_in and built_in.family in FAMILIES else OTHERS


class Names:
    """The names of one comparison's settings, values and columns."""

    def __init__(
        self, settings: Iterable[Settings], columns: Iterable[str] = (), own: Mapping[Any, str] | None = None
    ) -> None:
        """`own` has the user's names, under what they replace."""
        self._values: dict[str, set[Any]] = {}
        self._files: set[str] = set()
        """The labels of bare CSV files, which name no data set. `local.csv` may be any algorithm's."""
        for values in settings:
            if "dataset" not in values:
                self._files.add(values["algo"])
            for key, value in values.items():
                self._values.setdefault(key, set()).add(value)
        texts = [text for values in self._values.values() for value in values for text in spellings(value)]
        # As everywhere, a metric's bare name means its test column.
        short_forms = {name.removeprefix("test_"): name for name in columns} | COST_SPELLINGS
        known = [*FAMILIES, "n", "status", *short_forms, *short_forms.values(), *self._values, *texts]
        self._own: dict[str, str] = {}
        for replaced, name in (own or {}).items():
            typed = short_name(as_stored(replaced))
            found = typed if typed in known else choose("algorithm, value or column to name", typed, known)
            self._own[found] = str(name)
            self._own.setdefault(short_forms.get(found, found), str(name))

    def own(self, name: str, otherwise: str) -> str:
        """The user's name for a setting, a column or a family, if there is one."""
        return self._own.get(name, otherwise)

    def key(self, key: str) -> str:
        return self.own(key, "algorithm" if key == "algo" else key)

    def value(self, key: str, value: Any) -> str:
        text, short = spellings(value)
        return self.own(text, self.own(short, self._usual(key, text)))

    def setting(self, key: str, value: Any) -> str:
        """Such as `tau=8`. A value stands alone if it says what it is, as `IID` does, or was renamed."""
        text = self.value(key, value)
        if key in _SELF_EXPLAINING or any(each in self._own for each in spellings(value)):
            return text
        return f"{self.key(key)}={text}"

    def _usual(self, key: str, text: str) -> str:
        built_in = _built_in(text) if key == "algo" and text not in self._files else None
        if built_in:
            return PAPERS_NAMES.get(text, built_in.__name__)
        if key == "partition":
            for pattern, name in _PARTITIONS.items():
                if re.fullmatch(pattern, text):
                    return re.sub(pattern, name, text)
        if key in _PLACES:
            short = _without_place(text)
            namesakes = [each for each in self._values[key] if _without_place(show(each)) == short]
            return short if len(namesakes) == 1 else text
        return text


def _without_place(text: str) -> str:
    if text.startswith(("hf:", "timm:")):
        return text
    name = short_name(text)
    return Path(text).name if name == text and Path(text).is_absolute() else name


@cache
def _built_in(algo: str) -> type[Algorithm] | None:
    """Not by `algorithms.find`, which would run a user's file."""
    if algo not in algorithms.shipped():
        return None
    return plugins.class_in(vars(importlib.import_module(f"fedsim.algorithms.{algo}")), algo, Algorithm)
